#pragma once

#include <cstdint>

#include "absl/container/btree_map.h"
#include "kernels/operator.h"
#include "kernels/segment.h"
#include "server/backend/backend.h"

namespace rondo {

// Slots past the end of the pool, large enough for any operator's checkpoint, in which an export
// can settle a journal without touching the session. A pool with n of them ends at ScratchSlot(n).
Slot ScratchSlot(const BackendOptions& options, int index, int64_t least_bytes = 0);

// Knows what the journal of every slot holds (see kernels/slot.h), and decides when a checkpoint
// is rewritten. Back ends plan each job as it starts, on the thread that starts it.
class JournalPlanner {
 public:
  explicit JournalPlanner(int write_back_period) : period_(write_back_period) {}

  // The segment that carries out a run. Its first_token is left to the caller.
  Segment PlanRun(const OperatorSpec& spec, Phase phase, const TokenRun& run);

  // A segment of no tokens that leaves the true state of `from` as a checkpoint in a scratch
  // slot.
  Segment PlanCopy(Slot from, int32_t rewind, Slot to) const;

  // Notes that a slot now holds a checkpoint alone.
  void Reset(const OperatorSpec& spec, Slot slot);

 private:
  struct Cursor {
    int start = 0;
    int length = 0;
    // Shortens a slot's first cycle, so that sessions that start together write back apart.
    int head_start = 0;
  };

  Cursor CursorOf(Slot slot, int32_t rewind) const;
  Cursor& Renew(const OperatorSpec& spec, Slot slot);

  int period_;
  int next_head_start_ = 0;
  absl::btree_map<Slot, Cursor> cursors_;
};

}  // namespace rondo
