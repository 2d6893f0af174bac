#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/core/disk_job.h"
#include "server/store/disk_queue.h"
#include "server/store/state_folder.h"

namespace rondo {

// A state folder in the scheduler's terms.
class Disk {
 public:
  // Takes what StateFolder::Open gave, and the programs of its models. Sessions whose records
  // cannot be read are moved to the inventory's `unreadable`, for the caller to report.
  Disk(std::unique_ptr<StateFolder> folder, std::vector<Program> programs, Inventory& inventory);

  // Call it once.
  FolderContents TakeContents() { return std::move(contents_); }

  // Any thread may call these two. Inspect waits for the disk, and fails as StateFolder's does.
  std::string FileOf(const SessionKey& key) const;
  absl::StatusOr<SessionFile> Inspect(const std::filesystem::path& file) const;

  // Never waits. `done` runs on another thread.
  void Start(const DiskJob& job, DiskQueue::Done done);

  // Requires that every file is up to date, and that no job is in flight or will be.
  absl::Status MarkCleanStop() const { return folder_->MarkCleanStop(); }

 private:
  const std::unique_ptr<StateFolder> folder_;
  const std::vector<Program> programs_;
  FolderContents contents_;
  DiskQueue queue_;
};

}  // namespace rondo
