// Where a session's state lives in the pool, and in what form.
//
// A slot holds a base state and a journal of the steps taken since. The true state is the base
// state with the journal replayed on it. To flush the journal is to store that as the base state.
// A step's entry has its key k, decay and update u in fp32. Replay repeats the step's arithmetic,
// s = fma(k, u, s * decay), so the moment of a flush changes no bit. An entry of `rwkv7` or
// `mamba3` holds inputs instead, from which replay derives the step: see low_rank.h. `rwkv7` stores
// each entry in one piece, from `keys` on.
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

inline constexpr int kFloatsPerVector = 4;  // What a kernel loads at once.

// The most entries that a journal holds between jobs.
inline constexpr int kJournalSteps = 8;

// Offsets and sizes count floats. The parts of a slot are
//
//   base state   [rows, pitch]                          at 0
//   keys         [entry_keys, ring, pitch]
//   last_keys    [value_heads, rank, pitch]
//   decays       [value_heads, ring, decay_pitch]
//   updates      [value_heads, ring, value_dim]
//   last_values  [value_heads, rank, value_dim]
//   angles       [value_heads, angles]
//
// Only `mamba3` has last_keys, last_values and angles, the carry of its base state: see low_rank.h.
// Where each element has a decay of its own, `decays` holds each row's step size instead.
// `diagonal` has one row, and its entries are whole states: updates is [ring, width].
struct SlotLayout {
  int64_t rows;
  int columns;  // Of the canonical state.
  int pitch;    // Columns, padded to 16 bytes. Padding holds zeros.
  // Entries in the circular journal: a power of two, or 0. A draft adds its entries while other
  // threads may still be replaying the old ones, so drafts double it.
  int ring;
  int rank;
  int entry_keys;     // One for each key head, in each rank of a multi-input `mamba3`.
  int decay_columns;  // Of one head's entry.
  int decay_pitch;
  int64_t keys;
  int64_t last_keys;
  int64_t decays;
  int64_t updates;
  int64_t last_values;
  int64_t angles;
  int64_t end;
};

// The decay of a `mamba3` entry is its angles, and then these.
enum TrapezoidWeight : int { kStateWeight, kLastTokenWeight, kTokenWeight, kNumTrapezoidWeights };

SlotLayout SlotLayoutOf(const OperatorSpec& spec);

int64_t SlotBytes(const OperatorSpec& spec);

}  // namespace rondo
