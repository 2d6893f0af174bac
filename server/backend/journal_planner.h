#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "kernels/segment.h"
#include "server/backend/backend.h"

namespace rondo {

// Slots past the end of the pool, large enough for any program's state, in which an export can
// flush a journal without touching the session. A pool with n of them ends at ScratchSlot(n).
Slot ScratchSlot(const BackendOptions& options, int index, int64_t least_bytes = 0);

// Cuts a run's segment at its checkpoints. Taken in order, each piece reads the slot that the one
// before it wrote. The last, which may have no tokens, writes the run's own slot.
std::vector<Segment> CutAtCheckpoints(const Segment& segment,
                                      std::span<const Checkpoint> checkpoints);

// Knows what the journal of every slot holds (see kernels/slot.h), and decides when a base state
// is rewritten. Back ends plan each job as it starts, on the thread that starts it.
class JournalPlanner {
 public:
  explicit JournalPlanner(const BackendOptions& options);

  // The segment that carries out a run. Its first_token is left to the caller. Also notes that the
  // slots of the run's checkpoints have empty journals.
  Segment PlanRun(int model, const TokenRun& run);

  // Calls PlanRun for runs whose tokens lie end to end, from `first_token` on.
  std::vector<Segment> PlanRuns(int model, std::span<const TokenRun> runs, int first_token = 0);

  // Notes that the latest segment planned for a slot, a decode in place, has not been run.
  void Undo(const Segment& segment);

  // A segment of no tokens that leaves the state, less its draft tokens, as a base state in a
  // scratch slot. It is also the `before` of the export's StateLayout::Copies.
  Segment PlanExport(const StateTransfer& transfer, Slot scratch) const;

  // Notes that the slot now holds a base state, and the draft from the start of its journal.
  void PlanImport(int model, const StateTransfer& transfer);

  // Notes that the child's slot is now a copy of the parent's, byte for byte.
  void NoteFork(const ForkJob& job);

 private:
  struct Model {
    int64_t slot_bytes;
    bool defers;  // Whether an ordinary decode gains from writing entries in place of the state.
    int period;   // Decode rewrites a state once in this many tokens.
    int next_stagger = 0;
  };

  // Which entries of a slot's circular journal are in use.
  struct Cursor {
    int start = 0;
    int length = 0;
    // Shortens a slot's first period, so that sessions that start together do not all write their
    // states back in the same step.
    int stagger = 0;
  };

  Segment PlanCopy(Slot from, int32_t rewind, Slot to) const;
  Cursor CursorOf(Slot slot, int32_t rewind) const;
  // For a slot that is about to be overwritten.
  Cursor& ResetCursor(int model, Slot slot);

  std::vector<Model> models_;
  absl::flat_hash_map<Slot, Cursor> cursors_;
  absl::btree_set<Slot> slots_;  // The keys of `cursors_`, in order.
};

}  // namespace rondo
