#include "server/backend/journal_planner.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "kernels/round_up.h"
#include "server/backend/state_layout.h"

namespace rondo {
namespace {

// How many tokens a decode takes between write-backs. For a low-rank update, a period below the
// `longest` may be quicker.
int PeriodOf(const Program& program, int longest) {
  const std::optional<Family> family = FamilyOf(program);
  if (!family || !HasLowRankUpdate(*family)) return longest;
  const OperatorSpec spec = StateLayout(program).recurrences().front().spec;
  // Replay adds two products for each rank. With more entries it outlasts the reading of the state.
  if (IsTrapezoidal(*family)) return std::min(longest, spec.mimo_rank > 0 ? 4 : 6);

  // The entries of `rwkv7` are large, so it takes the period p that moves the fewest bytes. A step
  // writes 1 / p of the state and 1 - 1 / p of an entry, and reads (p - 1) / 2 entries.
  const SlotLayout slot = SlotLayoutOf(spec);
  const double entries_per_state = 1.0 * slot.keys * slot.ring / (slot.end - slot.keys);
  const double cheapest = std::sqrt(2 * std::max(entries_per_state - 1, 0.0));
  return std::clamp(static_cast<int>(std::lround(cheapest)), 1, longest);
}

}  // namespace

Slot ScratchSlot(const BackendOptions& options, int index, int64_t least_bytes) {
  int64_t largest = least_bytes;
  for (const Program& program : options.programs) largest = std::max(largest, SlotBytes(program));
  return Slot{RoundUp(options.pool_bytes, kSlotAlignment) + index * largest};
}

std::vector<Segment> CutAtCheckpoints(const Segment& segment,
                                      std::span<const Checkpoint> checkpoints) {
  std::vector<Segment> pieces = {segment};
  for (const auto& [tokens, slot] : checkpoints) {
    const int32_t cut = segment.first_token + tokens;
    pieces.back().write_slot = slot;
    pieces.back().num_tokens = cut - pieces.back().first_token;
    pieces.push_back({.read_slot = slot,
                      .write_slot = segment.write_slot,
                      .first_token = cut,
                      .num_tokens = segment.num_tokens - tokens});
  }
  return pieces;
}

JournalPlanner::JournalPlanner(const BackendOptions& options) {
  for (const Program& program : options.programs) {
    const std::optional<Family> family = FamilyOf(program);
    models_.push_back({.slot_bytes = SlotBytes(program),
                       .defers = !family || IsLinearAttention(*family),
                       .period = PeriodOf(program, options.write_back_period)});
  }
}

Segment JournalPlanner::PlanRun(int model, const TokenRun& run) {
  if (run.write_slot == kNoSlot) return PlanCopy(run.read_slot, run.rewind, kNoSlot);
  const Cursor before = CursorOf(run.read_slot, run.rewind);
  const bool in_place = run.read_slot == run.write_slot;
  for (const Checkpoint& checkpoint : run.checkpoints) ResetCursor(model, checkpoint.slot);
  Segment segment = PlanCopy(run.read_slot, run.rewind, run.write_slot);
  Cursor& after = in_place ? cursors_[run.write_slot] : ResetCursor(model, run.write_slot);

  const bool defer = in_place && run.phase == Phase::kDecode && models_[model].defers;
  // A write-back covers an ordinary run's own tokens, but can only precede those of a draft.
  const int room = models_[model].period - before.stagger - before.length - (run.draft ? 0 : 1);

  segment.num_tokens = run.num_tokens;
  if (defer && run.num_tokens <= room) {
    segment.persist = Persist::kEntries;
    after.length = before.length + run.num_tokens;
    return segment;
  }
  segment.persist = run.draft ? Persist::kStateThenEntries : Persist::kState;
  after.start = (before.start + before.length) % (2 * kJournalSteps);
  after.length = run.draft ? run.num_tokens : 0;
  if (defer) after.stagger = 0;
  return segment;
}

std::vector<Segment> JournalPlanner::PlanRuns(int model, std::span<const TokenRun> runs,
                                              int first_token) {
  std::vector<Segment> segments;
  segments.reserve(runs.size());
  for (const TokenRun& run : runs) {
    segments.emplace_back(PlanRun(model, run)).first_token = first_token;
    first_token += run.num_tokens;
  }
  return segments;
}

void JournalPlanner::Undo(const Segment& segment) {
  cursors_[segment.read_slot] = {segment.journal_start, segment.journal_length};
}

Segment JournalPlanner::PlanCopy(Slot from, int32_t rewind, Slot to) const {
  const Cursor cursor = CursorOf(from, rewind);
  return {.read_slot = from,
          .write_slot = to,
          .journal_start = static_cast<int16_t>(cursor.start),
          .journal_length = static_cast<int16_t>(cursor.length)};
}

Segment JournalPlanner::PlanExport(const StateTransfer& transfer, Slot scratch) const {
  return PlanCopy(transfer.slot, transfer.rewind + transfer.draft_tokens, scratch);
}

void JournalPlanner::PlanImport(int model, const StateTransfer& transfer) {
  ResetCursor(model, transfer.slot).length = transfer.draft_tokens;
}

void JournalPlanner::NoteFork(const ForkJob& job) {
  const Cursor parent = CursorOf(job.from, job.rewind);
  Cursor& child = ResetCursor(job.model, job.to);
  child = {parent.start, parent.length, child.stagger};
}

JournalPlanner::Cursor JournalPlanner::CursorOf(Slot slot, int32_t rewind) const {
  const auto found = cursors_.find(slot);
  if (found == cursors_.end()) return {};
  Cursor cursor = found->second;
  cursor.length -= rewind;
  return cursor;
}

JournalPlanner::Cursor& JournalPlanner::ResetCursor(int model, Slot slot) {
  // Slots of other sizes may once have started within this one. Dropping them bounds the map.
  const Slot end{static_cast<int64_t>(slot) + models_[model].slot_bytes};
  for (auto old = slots_.lower_bound(slot); old != slots_.end() && *old < end;
       old = slots_.erase(old)) {
    cursors_.erase(*old);
  }
  slots_.insert(slot);
  int& stagger = models_[model].next_stagger;
  stagger = (stagger + 1) % models_[model].period;
  return cursors_[slot] = {.stagger = stagger};
}

}  // namespace rondo
