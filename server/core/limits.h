// The server's bounds, under the names that the config gives them. docs/config.md explains each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>
#include <string>

#include "absl/time/time.h"
#include "kernels/page.h"
#include "kernels/readout.h"
#include "server/backend/program.h"
#include "server/backend/state_layout.h"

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

  // The tiers below the device. Each budget counts the sessions that live there.
  int64_t host_tier_bytes = 0;
  int64_t disk_tier_bytes = 64 * kGiB;
  int64_t disk_lanes = 4;  // Reads and writes at once. Each has pinned memory for any state.
  absl::Duration save_interval = absl::InfiniteDuration();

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
};

// What one identity's live sessions may come to, over all models and tiers.
struct Quota {
  int64_t max_sessions = std::numeric_limits<int64_t>::max();
  int64_t max_state_bytes = std::numeric_limits<int64_t>::max();  // See ModelPlan::state_bytes.
};

using Quotas = std::map<std::string, Quota>;  // An identity that is not listed has no limit.

// All that the scheduler knows of a model.
struct ModelPlan {
  // Sets the sizes that follow from the program, and leaves the three counts to the caller.
  static ModelPlan Of(const Program& program);

  OutputSize OutputOf(Readout readout) const;

  int64_t slot_bytes = 0;
  int64_t input_bytes = 0;  // Of one token, as is output_bytes.
  int64_t output_bytes = 0;
  int64_t logits_bytes = 0;  // 0 unless it is a language model.
  int64_t state_bytes = 0;   // In canonical form.
  int64_t parked_bytes = 0;  // What a session takes of a lower tier: it has room for any draft.
  int64_t page_bytes = 0;    // 0 unless it has attention.
  bool network = false;

  int64_t max_context_tokens = std::numeric_limits<int64_t>::max();

  int64_t slice_tokens = 0;  // A slice fits in a batch, and so does any decode append.
  int64_t spare_slots = 0;   // How many prefills can be under way.
  // How many sessions can be on their way to the device. Like the spares they come out of the pool.
  // At least kMinTransitSlots if there is a host tier or a disk, and otherwise of no use.
  int64_t transit_slots = 0;

  // Appends of this length and more run whole, and are refused if no batch can hold them.
  int64_t shortest_unsliced = std::numeric_limits<int64_t>::max();
};

// Exports, imports, saves and loads move a state's pages in parts of about this size.
inline constexpr int64_t kTransferPartBytes = 16 * kMiB;

constexpr int64_t PagesPerPart(int64_t page_bytes) {
  return page_bytes == 0 ? 0 : std::max<int64_t>(kTransferPartBytes / page_bytes, kMaxTailPages);
}

// A fork may need one for the parent and one for the child.
inline constexpr int64_t kMinTransitSlots = 2;

}  // namespace rondo
