#include "server/core/limits.h"

#include "kernels/round_up.h"
#include "kernels/segment.h"
#include "server/backend/backend.h"

namespace rondo {

ModelPlan ModelPlan::Of(const Program& program) {
  const StateLayout layout(program);
  const int64_t largest_state = layout.CanonicalBytes(HasDrafts(program) ? kMaxDecodeTokens : 0);
  return {.slot_bytes = layout.slot_bytes(),
          .input_bytes = InputBytesPerToken(program),
          .output_bytes = OutputSizeOf(program, Readout::kOutput).per_token,
          .logits_bytes = OutputSizeOf(program, Readout::kLastLogits).per_append,
          .state_bytes = layout.CanonicalBytes(),
          .parked_bytes = RoundUp(largest_state, kStagingAlignment),
          .page_bytes = layout.page_bytes(),
          .network = NetworkOf(program) != nullptr};
}

OutputSize ModelPlan::OutputOf(Readout readout) const {
  if (readout == Readout::kOutput) return {.per_token = output_bytes};
  if (readout == Readout::kLogProbabilities) return {.per_token = sizeof(float)};
  return {.per_append = readout == Readout::kLastLogits ? logits_bytes : 0};
}

}  // namespace rondo
