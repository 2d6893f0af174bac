// What passes between the scheduler and the other replicas of a fleet. docs/fleet.md has the plan.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/core/disk_job.h"
#include "server/core/refusal.h"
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

// What a replica is told of a key that has become its own.
struct DirectoryEntry {
  History history;
  bool lost = false;
  // What the key's identity has in the whole fleet, apart from this key.
  int64_t other_sessions = 0;
  int64_t other_state_bytes = 0;
};

struct Claimed {
  DirectoryEntry entry;
  std::optional<FolderContents::Found> session;  // Its file is now in this replica's folder.
  std::vector<ReplyCache::Reply> replies;        // The session's latest, the oldest first.
};

// A key is this replica's alone from the end of a claim that succeeds until the start of the next
// job, which gives it up. No two jobs in flight are about the same key, nor is any DiskJob.
//
// A claim that fails is followed by kUndoClaim. Any other job that fails is repeated.
struct FleetJob {
  enum class Kind {
    kClaim,
    kUndoClaim,
    kRelease,  // Its session's file is up to date, and is for whoever claims it next.
    kLose,     // Its session is lost.
    kVacate,   // It has no session, and no file of one.
  };

  Kind kind;
  SessionKey key;
  History history;                         // For the last three.
  std::vector<ReplyCache::Reply> replies;  // For a release.
};

}  // namespace rondo
