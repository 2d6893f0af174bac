#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/core/disk_job.h"
#include "server/store/disk_queue.h"
#include "server/store/state_folder.h"
#include "server/store/tombstone_log.h"

namespace rondo {

// A state folder, with the threads that run the scheduler's jobs in it.
class Disk {
 public:
  struct Options {
    int64_t max_tombstones = 0;  // To keep in the folder. A fleet keeps its own in Valkey.
  };

  // `folder` and `inventory` come from StateFolder::Open.
  Disk(std::unique_ptr<StateFolder> folder, Inventory inventory, Options options);

  // Moves out what the folder held at start-up, so call it only once.
  FolderContents TakeContents() { return std::move(contents_); }

  // Any thread may call these two: see StateFolder.
  std::string FileOf(const SessionKey& key) const { return folder_->FileOf(key); }
  absl::StatusOr<FolderContents::Found> Inspect(const std::filesystem::path& file) const {
    return folder_->Inspect(file);
  }

  // Never waits. `done` runs on another thread.
  void Start(const DiskJob& job, DiskQueue::Done done) { queue_.Start(job, std::move(done)); }

  // Never waits.
  void Append(std::vector<Tombstone> tombstones) {
    if (tombstones_) tombstones_->Append(std::move(tombstones));
  }

  bool has_tombstones() const { return tombstones_.has_value(); }
  // Calls `then` once the tombstones appended so far have been written. Requires has_tombstones().
  void AfterWriting(absl::AnyInvocable<void() &&> then) {
    tombstones_->AfterWriting(std::move(then));
  }

  // Requires that every file is up to date, and that no job is in flight or will be.
  absl::Status MarkCleanStop() const { return folder_->MarkCleanStop(); }

 private:
  const std::unique_ptr<StateFolder> folder_;
  FolderContents contents_;
  std::optional<TombstoneLog> tombstones_;
  DiskQueue queue_;
};

}  // namespace rondo
