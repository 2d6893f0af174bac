#include "server/engine/disk.h"

namespace rondo {

Disk::Disk(std::unique_ptr<StateFolder> folder, Inventory inventory, Options options)
    : folder_(std::move(folder)), queue_(*folder_) {
  contents_.sessions = std::move(inventory.sessions);
  for (const Inventory::Damaged& damaged : inventory.damaged) {
    contents_.unusable.push_back(damaged.file);
  }
  contents_.file_name = [this](const SessionKey& key) { return FileOf(key); };
  if (options.max_tombstones > 0) {
    tombstones_.emplace(folder_->path(), folder_->models(), options.max_tombstones,
                        contents_.tombstones);
  }
}

}  // namespace rondo
