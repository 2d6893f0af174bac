#include "server/engine/disk.h"

namespace rondo {

Disk::Disk(std::unique_ptr<StateFolder> folder, Inventory inventory, Options options)
    : folder_(std::move(folder)), options_(std::move(options)), queue_(*folder_) {
  contents_.sessions = std::move(inventory.sessions);
  for (const Inventory::Damaged& damaged : inventory.damaged) {
    contents_.unusable.push_back(damaged.file);
  }
  contents_.file_name = [this](const SessionKey& key) { return FileOf(key); };
  if (options_.max_tombstones > 0) {
    tombstones_.emplace(folder_->path(), folder_->models(), options_.max_tombstones,
                        contents_.tombstones);
  }
}

void Disk::Start(const DiskJob& job, DiskQueue::Done done) {
  const bool commits = job.kind == DiskJob::Kind::kWrite && job.state != nullptr;
  if (!commits || !options_.on_saved) return queue_.Start(job, std::move(done));
  queue_.Start(job, [this, key = job.file.key, position = job.file.position,
                     done = std::move(done)](absl::Status status) mutable {
    if (status.ok()) options_.on_saved(key, position);
    std::move(done)(std::move(status));
  });
}

}  // namespace rondo
