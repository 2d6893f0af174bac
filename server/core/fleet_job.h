// The scheduler's interface to the other replicas of a fleet. docs/fleet.md has the protocol.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/base/limits.h"
#include "server/base/refusal.h"
#include "server/core/disk_job.h"
#include "server/core/request.h"
#include "server/core/sessions/reply_cache.h"

namespace rondo {

// A key's earlier sessions, wherever they were.
struct History {
  static constexpr size_t kMaxEndings = 8;

  struct Ending {
    std::string opening_request;
    Reason why;  // Closed or expired.
  };

  std::vector<Ending> endings;  // The latest last.
  Epoch last_epoch{};
};

// What a replica learns about a key when it becomes the key's owner.
struct DirectoryEntry {
  History history;
  bool lost = false;
  // What the key's identity has in the whole fleet, apart from this key.
  Usage other_usage;
};

struct Claimed {
  DirectoryEntry entry;
  std::optional<FolderContents::Found> session;  // Its file is now in this replica's folder.
  std::vector<ReplyCache::Reply> replies;        // The session's latest, the oldest first.
};

// This replica owns a key from the end of a successful kClaim until the next job for that key
// starts. Any kind but kClaim and kResize gives the key up. A key has at most one such job, or one
// DiskJob, in flight.
//
// A claim that fails is followed by kUndoClaim. Any other job that fails is repeated.
//
// Resizes are independent of those rules: they run in order among themselves.
struct FleetJob {
  enum class Kind {
    kClaim,
    kUndoClaim,
    kRelease,      // Its session's file is up to date, and is for whoever claims it next.
    kLose,         // Its session is lost.
    kDeleteClaim,  // It has no session, and no file of one.
    kResize,       // Its session now counts for so many bytes against its owner's quota.
  };

  Kind kind;
  SessionKey key;
  History history;                         // For kLose and kDeleteClaim.
  std::vector<ReplyCache::Reply> replies;  // For kRelease.

  // For kResize. If `grant` is not 0, the session waits for permission to grow, which is refused if
  // its identity would then have more than `max_state_bytes` in the whole fleet. The answer goes to
  // Scheduler::FinishGrowth.
  int64_t state_bytes = 0;
  uint64_t grant = 0;
  int64_t max_state_bytes = 0;
};

}  // namespace rondo
