// The scheduler's statistics and events, for metrics and logs.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/core/request.h"

namespace rondo {

struct SchedulerStats {
  struct TierUse {
    int64_t sessions = 0;
    int64_t bytes = 0;  // Of slots and pages.
    int64_t pages = 0;  // A page that sessions share counts once.
  };

  // Since the start.
  struct Tokens {
    int64_t cache_hits = 0;  // Prompt tokens that came from the prefix cache.
    int64_t guessed = 0;
    int64_t guessed_right = 0;
  };

  std::vector<int64_t> sessions;         // Live, by model.
  std::vector<Tokens> tokens;            // By model.
  std::array<TierUse, kNumTiers> tiers;  // By Tier.
  int64_t spare_bytes = 0;               // Of the pool: the spare slots.
  int64_t shared_pages = 0;              // On the device, those that several sessions hold.
  int64_t queued_appends = 0;            // Those that are running included.
  int64_t generations = 0;               // Those that are paused included.
  int64_t reply_cache_bytes = 0;
  int64_t prefix_cache_entries = 0;
  int64_t prefix_cache_device_bytes = 0;  // With the pages that sessions hold too.
  int64_t prefix_cache_host_bytes = 0;
  int64_t folder_bytes = 0;      // Counted against Limits::folder_bytes.
  int64_t unsaved_sessions = 0;  // Changed since their last save. 0 without a disk.
  absl::Duration oldest_unsaved_change;
  int64_t lost_sessions = 0;     // Lost to a crash or a bad file, and not yet closed.
  int64_t expired_sessions = 0;  // Since the start.
};

// An operation on one session's state that has just succeeded or failed.
struct StateEvent {
  enum class Kind {
    kMove,    // Between tiers. A move to the device is a restore.
    kSave,    // Any write of its file, as part of a move or not.
    kRemove,  // Of its file.
    kExpire,  // Expiry and loss both end the session.
    kLose,
  };

  Kind kind;
  const SessionKey& session;
  Tier from = Tier::kDisk;
  Tier to = Tier::kDisk;
  int64_t bytes = 0;
  absl::Duration duration;  // For a restore, since the session was first needed.
  absl::Status status;      // DataLoss if the session is lost.
};

using OnStateEvent = std::function<void(const StateEvent&)>;

}  // namespace rondo
