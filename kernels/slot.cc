#include "kernels/slot.h"

#include "kernels/round_up.h"

namespace rondo {

SlotLayout SlotLayoutOf(const OperatorSpec& spec) {
  constexpr int kFloatsPerVector = 4;
  const bool diagonal = spec.family == Family::kDiagonal;

  SlotLayout layout{};
  layout.rows = diagonal ? 1 : int64_t{spec.value_heads} * spec.value_dim;
  layout.columns = diagonal ? spec.width : spec.key_dim;
  layout.pitch = RoundUp(layout.columns, kFloatsPerVector);
  layout.keys = layout.rows * layout.pitch;
  if (diagonal) {
    layout.ring = spec.drafts ? kJournalSteps : 0;
    layout.updates = layout.decays = layout.keys;
    layout.end = layout.updates + int64_t{layout.ring} * spec.width;
    return layout;
  }
  const int64_t ring = layout.ring = spec.drafts ? 2 * kJournalSteps : kJournalSteps;
  const int decay_pitch = HasChannelDecay(spec.family) ? layout.pitch : 1;
  layout.decays = layout.keys + ring * spec.key_heads * layout.pitch;
  layout.updates = layout.decays + ring * spec.value_heads * decay_pitch;
  layout.end = layout.updates + ring * layout.rows;
  return layout;
}

int64_t SlotBytes(const OperatorSpec& spec) {
  return RoundUp(SlotLayoutOf(spec).end * SizeOf(DType::kFp32), kSlotAlignment);
}

}  // namespace rondo
