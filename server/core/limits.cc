#include "server/core/limits.h"

#include "kernels/round_up.h"
#include "kernels/segment.h"
#include "server/backend/backend.h"

namespace rondo {

ModelPlan ModelPlan::Of(const Program& program) {
  const int64_t largest_state = StateBytes(program, HasDrafts(program) ? kMaxDecodeTokens : 0);
  return {.slot_bytes = SlotBytes(program),
          .input_bytes = InputBytesPerToken(program),
          .output_bytes = OutputSizeOf(program, Readout::kOutput).per_token,
          .logits_bytes = OutputSizeOf(program, Readout::kLastLogits).per_append,
          .state_bytes = StateBytes(program),
          .parked_bytes = RoundUp(largest_state, kStagingAlignment),
          .network = NetworkOf(program) != nullptr};
}

OutputSize ModelPlan::OutputOf(Readout readout) const {
  if (readout == Readout::kOutput) return {.per_token = output_bytes};
  if (readout == Readout::kLogProbabilities) return {.per_token = sizeof(float)};
  return {.per_append = readout == Readout::kLastLogits ? logits_bytes : 0};
}

}  // namespace rondo
