// Where each part of a program's state lies in a slot, and the way from there to canonical form.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/operator.h"
#include "kernels/segment.h"
#include "server/backend/program.h"

namespace rondo {

// All recurrences of a slot keep their journals in step, so one Segment serves them all, each with
// its own offset added to the pool's address. Offsets and sizes count floats.
struct SlotMap {
  struct Recurrence {
    std::string name;
    OperatorSpec spec;
    int64_t offset;
  };

  // Rows of `columns` values, one for each recent token: see Segment::window_start.
  struct Window {
    std::string name;
    int length;
    int columns;
    int64_t offset;
  };

  std::vector<Recurrence> recurrences;  // In the order of their stages.
  std::vector<Window> windows;          // Likewise, and then a language model's last output.
  int64_t size = 0;
};

SlotMap SlotMapOf(const Program& program);

// `rows` runs of `columns` floats, which are `pitch` apart in a slot and dense in canonical form.
struct StatePiece {
  int64_t in_slot;
  int64_t in_state;
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  bool as_stored;  // If not, it is a recurrence's checkpoint, which an export must settle first.
};

// The pieces of StateTensors(program, draft_tokens), in a slot from which `before` would read the
// state that precedes those tokens.
std::vector<StatePiece> StatePieces(const SlotMap& map, int draft_tokens, const Segment& before);

}  // namespace rondo
