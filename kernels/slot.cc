#include "kernels/slot.h"

#include "kernels/low_rank.h"
#include "kernels/round_up.h"

namespace rondo {

SlotLayout SlotLayoutOf(const OperatorSpec& spec) {
  const bool diagonal = HasVectorState(spec.family);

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
  const int steps = IsLinearAttention(spec.family) ? kJournalSteps : 0;
  const int64_t ring = layout.ring = spec.drafts ? 2 * kJournalSteps : steps;
  layout.decay_columns = layout.decay_pitch = HasElementDecay(spec.family) ? spec.value_dim : 1;
  if (HasChannelDecay(spec.family)) {
    layout.decay_columns = layout.columns;
    layout.decay_pitch = layout.pitch;
  }
  const bool carries = IsTrapezoidal(spec.family);
  if (carries) layout.decay_columns = layout.decay_pitch = spec.angles + kNumTrapezoidWeights;
  layout.rank = ErasesAndAdds(spec.family) ? 2 : spec.readouts();
  layout.entry_keys = spec.readouts() * spec.key_heads;

  if (ErasesAndAdds(spec.family)) {
    const int entry_floats = low_rank::Rwkv7EntryFloats(layout.pitch, spec.value_dim);
    layout.end = layout.keys + ring * spec.value_heads * entry_floats;
    return layout;
  }

  const int64_t carried_rank = carries ? layout.rank : 0;
  layout.last_keys = layout.keys + ring * layout.entry_keys * layout.pitch;
  layout.decays = layout.last_keys + carried_rank * spec.value_heads * layout.pitch;
  layout.updates = layout.decays + ring * spec.value_heads * layout.decay_pitch;
  layout.last_values = layout.updates + ring * layout.rows;
  layout.angles = layout.last_values + carried_rank * layout.rows;
  layout.end = layout.angles + int64_t{spec.value_heads} * spec.angles;
  return layout;
}

int64_t SlotBytes(const OperatorSpec& spec) {
  return RoundUp(SlotLayoutOf(spec).end * SizeOf(DType::kFp32), kSlotAlignment);
}

}  // namespace rondo
