#include "kernels/slot.h"

#include "kernels/round_up.h"

namespace rondo {
namespace {

constexpr int64_t kJournalSteps = 8;

// A step is replayed from its key, its decay and its update, in fp32.
int64_t JournalStepBytes(const OperatorSpec& spec) {
  if (spec.family == Family::kDiagonal) return 0;
  const int64_t decay = HasChannelDecay(spec.family) ? spec.key_dim : 1;
  return spec.value_heads * (spec.key_dim + decay + spec.value_dim) * SizeOf(DType::kFp32);
}

}  // namespace

int64_t SlotBytes(const OperatorSpec& spec) {
  return RoundUp(StateBytes(spec) + kJournalSteps * JournalStepBytes(spec), kSlotAlignment);
}

}  // namespace rondo
