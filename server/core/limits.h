// The server's bounds, under the names that the config gives them. docs/config.md explains each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "kernels/page.h"
#include "kernels/readout.h"
#include "server/backend/program.h"
#include "server/backend/state_layout.h"
#include "server/core/request.h"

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
  int64_t disk_lanes = 4;  // Reads and writes at once. Each has pinned memory for any state.
  // The longest that a change waits for its save to begin. Unless that is for ever, see also
  // kSaveWhenQuiet.
  absl::Duration save_interval = absl::Minutes(1);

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
  int64_t max_state_bytes = std::numeric_limits<int64_t>::max();  // Slots and pages.
};

struct Usage {
  int64_t sessions = 0;
  int64_t state_bytes = 0;
};

using Quotas = std::map<std::string, Quota>;  // An identity that is not listed has no limit.

// Exports, imports, saves and loads move a state's pages in parts of about this size.
inline constexpr int64_t kTransferPartBytes = 16 * kMiB;

constexpr int64_t PagesPerPart(int64_t page_bytes) {
  return page_bytes == 0 ? 0 : std::max<int64_t>(kTransferPartBytes / page_bytes, kMaxTailPages);
}

// All that the scheduler knows of a model.
struct ModelPlan {
  // Sets what follows from the program, and leaves the slices and the counts of slots to the
  // caller.
  static ModelPlan Of(const Program& program);

  OutputSize OutputOf(Readout readout) const;

  // Of a state at this position.
  int64_t PagesAt(Position position) const {
    return page_bytes == 0 ? 0 : PagesFor(static_cast<int64_t>(position));
  }
  int64_t SealedPagesAt(Position position, int64_t rewindable_tokens) const {
    return page_bytes == 0 ? 0 : SealedPages(static_cast<int64_t>(position), rewindable_tokens);
  }

  // What a state with so many pages takes of a tier below the device.
  int64_t OffloadedBytes(int64_t pages) const { return offloaded_bytes + pages * page_bytes; }
  // What its pages take of the device, with copies of the tail for a fork or a rewind.
  int64_t BytesToRestore(int64_t pages) const { return (pages + kMaxTailPages) * page_bytes; }

  // The slots that the pool sets aside, beyond those of the sessions that fit on the device.
  int64_t spare_slots() const { return prefill_slots + restore_slots; }

  int64_t slot_bytes = 0;
  int64_t input_bytes = 0;  // Of one token, as is output_bytes.
  int64_t output_bytes = 0;
  int64_t logits_bytes = 0;     // 0 unless it is a language model.
  int64_t state_bytes = 0;      // Of a slot in canonical form.
  int64_t offloaded_bytes = 0;  // The same with room for any draft.
  bool network = false;

  // These are left as they are unless it has attention.
  int64_t page_bytes = 0;
  int64_t pages_per_part = 0;
  int64_t max_context_tokens = std::numeric_limits<int64_t>::max();
  // The length of context at which a token's attention takes as long as the rest of its work.
  double attention_parity_tokens = std::numeric_limits<double>::infinity();

  // A prefill's slice, and the longer one that a network may take while none of its decodes waits.
  // Either fits in a batch, and so does any decode append.
  int64_t slice_tokens = 0;
  int64_t lone_slice_tokens = 0;

  int64_t prefill_slots = 0;  // How many prefills can be under way.
  // Spare slots for sessions that come to a full device. At least kMinRestoreSlots if there is a
  // host tier or a disk, and otherwise of no use.
  int64_t restore_slots = 0;

  // Appends of this length and more run whole, and are refused if no batch can hold them.
  int64_t shortest_unsliced = std::numeric_limits<int64_t>::max();
};

// A fork may need one for the parent and one for the child.
inline constexpr int64_t kMinRestoreSlots = 2;

}  // namespace rondo
