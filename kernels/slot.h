// Where a session's state lives in the pool.
#pragma once

#include <cstdint>

#include "kernels/operator.h"

namespace rondo {

// A slot is named by its offset in bytes from the start of the pool, so that models with states
// of different sizes share one budget.
enum class Slot : int64_t {};

// As a slot to read: a state of zeros.
inline constexpr Slot kNoSlot{-1};

// Slots start at multiples of this, and their sizes are multiples of it.
inline constexpr int64_t kSlotAlignment = 256;

// The size of a slot: the canonical state, then room for a journal of recent steps.
int64_t SlotBytes(const OperatorSpec& spec);

}  // namespace rondo
