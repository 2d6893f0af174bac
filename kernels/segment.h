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
// the append's start, changes no bit of the results.
inline constexpr int kChunkTokens = 64;

// No two segments of a batch share a slot.
struct Segment {
  Slot read_slot;      // The state before the tokens, or kNoSlot.
  Slot write_slot;     // The state after them. May equal read_slot.
  int32_t first_token;  // In the batch's inputs and outputs.
  int32_t num_tokens;   // With none, the state is copied.
};

}  // namespace rondo
