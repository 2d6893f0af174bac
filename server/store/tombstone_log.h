#pragma once

#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/core/disk_job.h"
#include "server/store/session_file.h"

namespace rondo {

// A lone server's record of its latest sessions: an append-only file of checksummed entries. A
// session has one entry from when it opens, which says that it is lost, and a second once it ends,
// which overrides the first. Every 2 * `limit` entries, the file is rewritten with the latest
// `limit` sessions that were closed or expired, and as many of the others. A thread of its own
// writes each entry at once, and has it synced within a second.
//
// A missing entry only turns "closed" or "expired" into "lost", or "lost" into "unknown". So
// nothing here fails or makes a client wait: a write that fails is dropped, and a read stops at the
// first damaged entry.
class TombstoneLog {
 public:
  // The caller holds the folder's lock. Gives `found` the entries of these models, the oldest
  // first. Those of other models stay in the file. A file that cannot be read is never written.
  TombstoneLog(const std::filesystem::path& folder, std::vector<StoredModel> models, int64_t limit,
               std::vector<Tombstone>& found);

  // Writes and syncs every entry first.
  ~TombstoneLog() = default;

  // Thread-safe, and never waits for the disk.
  void Append(std::vector<Tombstone> tombstones);

 private:
  // Entries as they lie in the file, without their lengths and checksums.
  using Entries = std::vector<std::string>;

  void Run(const std::stop_token& stop);
  absl::Status Write(const std::vector<Tombstone>& tombstones);
  void Sync() const;
  absl::Status Compact();
  absl::StatusOr<Entries> Load();

  const std::filesystem::path path_;
  const std::vector<StoredModel> models_;
  const int64_t limit_;

  // The thread's own.
  int64_t bytes_ = 0;  // Of the file's intact entries.
  bool torn_ = false;  // A crash or a failed write may have left something after those.
  int64_t entries_until_compaction_ = 0;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<Tombstone> unwritten_;

  std::jthread thread_;
};

}  // namespace rondo
