#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "kernels/page.h"
#include "kernels/readout.h"
#include "server/backend/page_counts.h"
#include "server/backend/program.h"
#include "server/backend/state_layout.h"
#include "server/base/limits.h"
#include "server/base/session_key.h"

namespace rondo {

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

  OutputSize OutputOf(Readout readout) const {
    return OutputSize::Of(readout, output_bytes, logits_bytes);
  }

  // How many KV pages a state has at this position.
  PageCounts PagesAt(Position position, int64_t rewindable_tokens = 0) const {
    if (page_bytes == 0) return {};
    return PageCounts::At(static_cast<int64_t>(position), rewindable_tokens);
  }

  bool has_context_limit() const {
    return max_context_tokens < std::numeric_limits<int64_t>::max();
  }

  // The bytes that a state with `pages` pages takes in the host tier or on the disk.
  int64_t OffloadedBytes(int64_t pages) const { return offloaded_bytes + pages * page_bytes; }
  // The device bytes that a restored state's pages need, including copies of its tail pages for a
  // fork or a rewind.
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

  // These keep their defaults unless the model has attention. Only full attention has pages.
  int64_t page_bytes = 0;
  int64_t pages_per_part = 0;
  int64_t max_context_tokens = std::numeric_limits<int64_t>::max();
  // The length of context at which a token's attention takes as long as the rest of its work.
  double attention_parity_tokens = std::numeric_limits<double>::infinity();

  // The tokens in a slice of a prefill. A network may take the longer `lone_slice_tokens` while
  // none of its decodes waits. Either fits in a batch, and so does any decode append.
  int64_t slice_tokens = 0;
  int64_t lone_slice_tokens = 0;

  int64_t prefill_slots = 0;  // How many prefills can be under way.
  // Spare slots for sessions that come to a full device. At least kMinRestoreSlots if there is a
  // host tier or a disk, and otherwise of no use.
  int64_t restore_slots = 0;

  // The members from here to head_guesses are only for a language model.
  bool prefix_cache = false;
  std::vector<int32_t> special_ids;  // In order.
  bool speculation = false;
  // The batch size, in tokens, at which computing takes as long as reading the weights.
  double weight_parity_tokens = 4;
  int head_guesses = 0;  // How many tokens its own head can guess in a step, if it has one.

  // Appends of this length and more run whole, and are refused if no batch can hold them.
  int64_t shortest_unsliced = std::numeric_limits<int64_t>::max();
};

// A fork may need one for the parent and one for the child.
inline constexpr int64_t kMinRestoreSlots = 2;

}  // namespace rondo
