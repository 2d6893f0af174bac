#include "server/store/disk_queue.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace rondo {

DiskQueue::DiskQueue(const StateFolder& folder, int threads) : folder_(folder) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

DiskQueue::~DiskQueue() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

void DiskQueue::Write(SavedSession session, std::shared_ptr<const std::byte> state, Done done) {
  SessionName name = session.name;
  Add({.name = std::move(name),
       .changes_folder = true,
       .run = [this, session = std::move(session),
               state = std::move(state)] { return folder_.Write(session, state.get()); },
       .done = std::move(done)});
}

void DiskQueue::Remove(SessionName name, Done done) {
  auto run = [this, name] { return folder_.Remove(name); };
  Add({std::move(name), /*changes_folder=*/true, std::move(run), std::move(done)});
}

void DiskQueue::Read(SessionName name, uint64_t position, std::shared_ptr<std::byte> state,
                     size_t bytes, Done done) {
  auto run = [this, name, position, state = std::move(state), bytes]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const SavedSession found, folder_.Read(name, {state.get(), bytes}));
    if (found.position == position) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat(folder_.FileOf(name), ": the file is at position ",
                                            found.position, ", but was saved at ", position));
  };
  Add({std::move(name), /*changes_folder=*/false, std::move(run), std::move(done)});
}

void DiskQueue::Add(Operation operation) {
  const std::lock_guard lock(mutex_);
  if (const auto [waiting, first] = behind_.try_emplace(operation.name); first) {
    MakeReady(std::move(operation));
  } else {
    waiting->second.push_back(std::move(operation));
  }
}

void DiskQueue::MakeReady(Operation operation) {
  std::deque<Operation>& line = operation.changes_folder ? changes_ : reads_;
  line.push_back(std::move(operation));
  changed_.notify_one();
}

void DiskQueue::Work() {
  std::unique_lock lock(mutex_);
  while (!stopping_ || !behind_.empty()) {
    if (!unsynced_.empty() && !syncing_) {
      SyncFolder(lock);
    } else if (!reads_.empty() || !changes_.empty()) {
      RunNext(lock);
    } else {
      changed_.wait(lock);
    }
  }
  changed_.notify_all();
}

void DiskQueue::RunNext(std::unique_lock<std::mutex>& lock) {
  std::deque<Operation>& line = reads_.empty() ? changes_ : reads_;
  Operation operation = std::move(line.front());
  line.pop_front();

  lock.unlock();
  absl::Status status = std::exchange(operation.run, nullptr)();
  const bool needs_sync = status.ok() && operation.changes_folder;
  if (!needs_sync) std::exchange(operation.done, nullptr)(std::move(status));
  lock.lock();

  if (needs_sync) {
    unsynced_.push_back(std::move(operation));
  } else {
    Retire(operation.name);
  }
}

void DiskQueue::SyncFolder(std::unique_lock<std::mutex>& lock) {
  std::vector<Operation> group = std::exchange(unsynced_, {});
  syncing_ = true;

  lock.unlock();
  const absl::Status status = folder_.Sync();
  for (Operation& operation : group) std::exchange(operation.done, nullptr)(status);
  lock.lock();

  syncing_ = false;
  for (const Operation& operation : group) Retire(operation.name);
}

void DiskQueue::Retire(const SessionName& name) {
  const auto entry = behind_.find(name);
  std::list<Operation>& waiting = entry->second;
  if (waiting.empty()) {
    behind_.erase(entry);
    return;
  }
  MakeReady(std::move(waiting.front()));
  waiting.pop_front();
}

}  // namespace rondo
