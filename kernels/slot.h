// Where a session's state lives in the pool, and in what form.
//
// A slot holds a checkpoint of the state and a journal of the steps taken since. The true state is
// the checkpoint with the journal replayed on it. A step's entry has its key k, decay and update u
// in fp32, and replaying it repeats the step's own arithmetic, s = fma(k, u, s * decay), so the
// moment at which a checkpoint is rewritten changes no bit.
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

// The most entries that a journal holds between jobs.
inline constexpr int kJournalSteps = 8;

// Offsets and sizes count floats. The parts of a slot are
//
//   checkpoint  [rows, pitch]                    at 0
//   keys        [key_heads, ring, pitch]
//   decays      [value_heads, ring, pitch or 1]
//   updates     [value_heads, ring, value_dim]
//
// `diagonal` has one row, and its entries are whole states: updates is [ring, width].
struct SlotLayout {
  int64_t rows;
  int columns;  // Of the canonical state.
  int pitch;    // Columns, padded to 16 bytes. Padding holds zeros.
  // Entries in the circular journal: a power of two, or 0. A draft adds its entries while other
  // threads may still be replaying the old ones, so drafts double it.
  int ring;
  int64_t keys;
  int64_t decays;
  int64_t updates;
  int64_t end;
};

SlotLayout SlotLayoutOf(const OperatorSpec& spec);

int64_t SlotBytes(const OperatorSpec& spec);

}  // namespace rondo
