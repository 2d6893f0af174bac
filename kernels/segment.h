// The unit of work of every kernel: a run of one session's tokens.
#pragma once

#include <cstdint>

#include "kernels/slot.h"

namespace rondo {

// An append is decoded if it has at most this many tokens, and prefilled otherwise.
inline constexpr int kMaxDecodeTokens = 8;

enum class Phase { kDecode, kPrefill };

constexpr Phase PhaseOf(int64_t append_tokens) {
  return append_tokens <= kMaxDecodeTokens ? Phase::kDecode : Phase::kPrefill;
}

// Prefill works in chunks of this many tokens. Slicing an append at multiples of it, counted from
// the append's start, changes no bit of the results, unless the back end says otherwise.
inline constexpr int kChunkTokens = 64;

// What a segment leaves in its write slot.
enum class Persist : int16_t {
  kState,             // The state after its tokens, as the new base state.
  kEntries,           // One more journal entry for each token. Requires read_slot == write_slot.
  kStateThenEntries,  // The state before its tokens as the base state, and an entry for each.
};

// No two segments of a batch share a slot.
struct alignas(16) Segment {
  // One that touches no slot and no token.
  static constexpr Segment Padding() {
    return {.read_slot = kNoSlot, .write_slot = kNoSlot, .persist = Persist::kEntries};
  }

  // A network also keeps each convolution's window: a row of inputs for each of the last few
  // tokens. Windows follow the journal. A slot has the window of its base state and then a row for
  // each entry, so the current window starts at row `journal_length`, and most steps write just one
  // row.
  //
  // Number the rows of that window and of the segment's tokens in one series. Those from
  // FirstWindowRow on are written, each at its number plus WindowShift.
  constexpr int FirstWindowRow(int window_length) const {
    return persist == Persist::kEntries ? window_length : -WindowShift();
  }
  constexpr int WindowShift() const {
    if (persist == Persist::kEntries) return journal_length;
    return persist == Persist::kState ? -num_tokens : 0;
  }

  Slot read_slot;       // The state before the tokens, or kNoSlot.
  Slot write_slot;      // May equal read_slot.
  int32_t first_token;  // In the batch's inputs and outputs.
  int32_t num_tokens;   // At most kMaxDecodeTokens unless `persist` is kState.
  // The entries of the read slot's journal to replay first.
  int16_t journal_start = 0;
  int16_t journal_length = 0;
  Persist persist = Persist::kState;
};

static_assert(kMaxDecodeTokens <= kJournalSteps, "a draft must fit in the journal");

}  // namespace rondo
