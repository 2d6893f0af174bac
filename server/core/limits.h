// The server's bounds, under the names that the config gives them. docs/config.md explains each.
#pragma once

#include <cstdint>
#include <limits>

#include "absl/time/time.h"

namespace rondo {

inline constexpr int64_t kMiB = int64_t{1} << 20;
inline constexpr int64_t kGiB = int64_t{1} << 30;

struct Limits {
  // Sessions.
  int64_t state_pool_bytes = 0;  // 0 until the device is known, unless the config gives it.
  int64_t prefill_slots = 0;     // 0 leaves it to PlanCapacity.
  int64_t max_sessions = 1 << 20;
  int64_t max_tombstones = 1 << 16;
  absl::Duration idle_timeout = absl::Hours(1);

  // Host memory.
  int64_t staging_bytes = 512 * kMiB;
  int64_t transfer_bytes = 128 * kMiB;
  int64_t reply_cache_bytes = 256 * kMiB;
  int64_t transport_bytes = 2 * kGiB;

  // Admission.
  int64_t max_message_bytes = 64 * kMiB;
  int64_t max_appends_per_message = 1024;
  int64_t max_queued_appends = 16384;
  int64_t max_queued_appends_per_session = 256;

  // Batches.
  int64_t lanes = 3;
  int64_t max_batch_sessions = 1024;
  int64_t max_batch_bytes = 64 * kMiB;
  int64_t prefill_slice_tokens = 1024;

  absl::Duration shutdown_grace = absl::Seconds(5);
};

// All that the scheduler knows of a model.
struct ModelPlan {
  int64_t slot_bytes = 0;
  int64_t input_bytes = 0;  // Of one token, as is output_bytes.
  int64_t output_bytes = 0;
  int64_t slice_tokens = 0;  // A slice fits in a batch, and so does any decode append.
  int64_t spare_slots = 0;   // How many prefills can be under way.
  // Appends of this length and more run whole, and are refused if no batch can hold them.
  int64_t shortest_unsliced = std::numeric_limits<int64_t>::max();
};

}  // namespace rondo
