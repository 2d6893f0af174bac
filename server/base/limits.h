// The server's bounds, under the names that the config gives them. docs/config.md explains each.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>

#include "absl/time/time.h"

namespace rondo {

inline constexpr int64_t kMiB = int64_t{1} << 20;
inline constexpr int64_t kGiB = int64_t{1} << 30;

// A session that has been idle for this long, and that its client has neither kept nor saved,
// expires if a new session would otherwise be refused.
inline constexpr absl::Duration kStaleAfter = absl::Hours(1);
// A changed session is saved once it has gone this long without another change.
inline constexpr absl::Duration kSaveWhenQuiet = absl::Seconds(3);

struct Limits {
  // Sessions.
  int64_t state_pool_bytes = 0;  // 0 until the device is known, unless the config gives it.
  int64_t prefill_slots = 0;     // 0 leaves it to PlanCapacity.
  int64_t max_sessions = 1 << 20;
  int64_t max_tombstones = 1 << 16;
  // With a timeout, any session that is not kept expires once it has been idle so long, if ever.
  // Without one, see kStaleAfter.
  std::optional<absl::Duration> idle_timeout;

  // The tiers below the device. Each budget counts the sessions that live there.
  int64_t host_tier_bytes = 0;
  int64_t disk_tier_bytes = 64 * kGiB;
  // The files of all live sessions, whatever their tier. A config's disk_tier_bytes sets both.
  int64_t folder_bytes = std::numeric_limits<int64_t>::max();
  int64_t disk_lanes = 4;  // Reads and writes at once. Each has a buffer of pinned memory.
  // The longest that a change waits for its save to begin. An infinite one turns off every timed
  // save, including those after kSaveWhenQuiet.
  absl::Duration save_interval = absl::Minutes(1);

  // Host memory.
  int64_t staging_bytes = 512 * kMiB;
  int64_t transfer_bytes = 128 * kMiB;
  int64_t reply_cache_bytes = 256 * kMiB;
  int64_t transport_bytes = 2 * kGiB;
  int64_t prefix_cache_host_bytes = 0;

  // Admission.
  int64_t max_message_bytes = 64 * kMiB;
  int64_t max_appends_per_message = 1024;
  int64_t max_queued_appends = 16384;
  int64_t max_queued_appends_per_session = 256;

  // Generation.
  int64_t max_generate_tokens = 32768;
  int64_t max_unsent_tokens = 256;

  // Batches.
  int64_t lanes = 3;
  int64_t max_batch_sessions = 1024;
  int64_t max_batch_bytes = 192 * kMiB;
  int64_t max_batch_tokens = 4096;   // Of a network.
  int64_t prefill_slice_tokens = 0;  // 0 leaves it to PlanCapacity.

  absl::Duration shutdown_grace = absl::Seconds(5);
  absl::Duration transfer_stall = absl::Seconds(30);  // How long a stream waits for its client.
};

// Limits on one identity's live sessions, summed over all models and tiers.
struct Quota {
  int64_t max_sessions = std::numeric_limits<int64_t>::max();
  int64_t max_state_bytes = std::numeric_limits<int64_t>::max();  // Slots and pages.
};

struct Usage {
  int64_t sessions = 0;
  int64_t state_bytes = 0;
};

using Quotas = std::map<std::string, Quota>;  // An identity that is not listed has no limit.

}  // namespace rondo
