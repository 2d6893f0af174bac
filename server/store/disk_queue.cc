#include "server/store/disk_queue.h"

#include <utility>

namespace rondo {

DiskQueue::DiskQueue(const StateFolder& folder, int threads)
    : folder_(folder), pool_("rondo-disk", threads) {}

void DiskQueue::Start(DiskJob job, Done done) {
  {
    const std::lock_guard lock(mutex_);
    std::deque<Entry>& queue = job.kind == DiskJob::Kind::kRead ? reads_ : changes_;
    queue.push_back({std::move(job), std::move(done)});
  }
  pool_.Post([this] { RunNext(); });
}

void DiskQueue::RunNext() {
  std::unique_lock lock(mutex_);
  std::deque<Entry>& queue = reads_.empty() ? changes_ : reads_;
  auto [job, done] = std::move(queue.front());
  queue.pop_front();
  lock.unlock();

  absl::Status status = folder_.Run(job);
  const bool changed_folder = job.kind == DiskJob::Kind::kRemove ||
                              (job.kind == DiskJob::Kind::kWrite && job.state != nullptr);
  if (status.ok() && changed_folder) return SyncThen(std::move(done));
  std::move(done)(std::move(status));
}

// A group commit: the jobs that end during one sync share the next.
void DiskQueue::SyncThen(Done done) {
  std::unique_lock lock(mutex_);
  unsynced_.push_back(std::move(done));
  if (std::exchange(syncing_, true)) return;
  while (!unsynced_.empty()) {
    std::vector<Done> group = std::exchange(unsynced_, {});
    lock.unlock();
    const absl::Status status = folder_.Sync();
    for (Done& each : group) std::exchange(each, nullptr)(status);
    lock.lock();
  }
  syncing_ = false;
}

}  // namespace rondo
