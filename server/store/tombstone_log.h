#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/base/periodic.h"
#include "server/base/task_pool.h"
#include "server/core/disk_job.h"
#include "server/store/session_file.h"

namespace rondo {

// A lone server's record of its latest sessions: an append-only file of checksummed entries. A
// session has one entry from when it opens, which says that it is lost, and a second once it ends,
// which overrides the first. Every 2 * `limit` entries, the file is rewritten with the latest
// `limit` sessions that were closed or expired, and as many of the others. Each entry is
// written at once, in the background, and synced within a second.
//
// A missing entry only turns "closed" or "expired" into "lost", or "lost" into "unknown". So
// nothing here fails: a write that fails is dropped, and a read stops at the first damaged entry.
class TombstoneLog {
 public:
  // The caller holds the folder's lock. Gives `found` the entries of these models, the oldest
  // first. Those of other models stay in the file. A file that cannot be read is never written.
  TombstoneLog(const std::filesystem::path& folder, std::vector<StoredModel> models, int64_t limit,
               std::vector<Tombstone>& found);

  // Writes and syncs every entry first.
  ~TombstoneLog();

  // Both are thread-safe, and never wait for the disk.
  void Append(std::vector<Tombstone> tombstones);
  // Calls `then`, perhaps on the log's thread, once the entries so far have been written. They then
  // survive a crash of the process, though not yet a loss of power.
  void AfterWriting(absl::AnyInvocable<void() &&> then);

 private:
  // Entries as they lie in the file, without their lengths and checksums.
  using Entries = std::vector<std::string>;

  void WriteAppended();
  absl::Status Write(const std::vector<Tombstone>& tombstones);
  void SyncIfWritten();
  absl::Status Compact();
  absl::StatusOr<Entries> Load();

  const std::filesystem::path path_;
  const std::vector<StoredModel> models_;
  const int64_t limit_;

  // Only for the writer's thread.
  int64_t bytes_ = 0;  // Of the file's intact entries.
  bool torn_ = false;  // A crash or a failed write may have left something after those.
  int64_t entries_until_compaction_ = 0;

  std::mutex mutex_;
  std::vector<Tombstone> unwritten_;
  std::atomic<bool> unsynced_ = false;

  // Neither is set if the file cannot be read. Replies wait for writes, so syncs have their own
  // thread.
  std::optional<TaskPool> writer_;
  std::optional<Periodic> syncer_;
};

}  // namespace rondo
