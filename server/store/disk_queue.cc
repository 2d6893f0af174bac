#include "server/store/disk_queue.h"

#include <utility>

namespace rondo {

DiskQueue::DiskQueue(const StateFolder& folder, int threads) : folder_(folder) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

DiskQueue::~DiskQueue() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

void DiskQueue::Start(DiskJob job, Done done) {
  const std::lock_guard lock(mutex_);
  std::deque<Entry>& line = job.kind == DiskJob::Kind::kRead ? reads_ : changes_;
  line.push_back({std::move(job), std::move(done)});
  ++outstanding_;
  changed_.notify_one();
}

void DiskQueue::Work() {
  std::unique_lock lock(mutex_);
  while (!stopping_ || outstanding_ > 0) {
    if (!unsynced_.empty() && !syncing_) {
      SyncChanges(lock);
    } else if (!reads_.empty() || !changes_.empty()) {
      RunNext(lock);
    } else {
      changed_.wait(lock);
    }
  }
  changed_.notify_all();
}

void DiskQueue::RunNext(std::unique_lock<std::mutex>& lock) {
  std::deque<Entry>& line = reads_.empty() ? changes_ : reads_;
  auto [job, done] = std::move(line.front());
  line.pop_front();

  lock.unlock();
  absl::Status status = folder_.Run(job);
  const bool changed_folder = job.kind == DiskJob::Kind::kRemove ||
                              (job.kind == DiskJob::Kind::kWrite && job.state != nullptr);
  const bool needs_sync = status.ok() && changed_folder;
  if (!needs_sync) std::exchange(done, nullptr)(std::move(status));
  lock.lock();

  if (needs_sync) {
    unsynced_.push_back(std::move(done));
  } else {
    --outstanding_;
  }
}

void DiskQueue::SyncChanges(std::unique_lock<std::mutex>& lock) {
  std::vector<Done> group = std::exchange(unsynced_, {});
  syncing_ = true;

  lock.unlock();
  const absl::Status status = folder_.Sync();
  for (Done& done : group) std::exchange(done, nullptr)(status);
  lock.lock();

  syncing_ = false;
  outstanding_ -= std::ssize(group);
}

}  // namespace rondo
