#include "server/backend/model_plan.h"

#include <variant>

#include "kernels/mtp.h"
#include "kernels/round_up.h"
#include "kernels/segment.h"
#include "server/backend/backend.h"

namespace rondo {
namespace {

// A token takes two operations for each weight, and four for each channel of its queries and each
// token of its context.
double AttentionParityTokens(const Network& network) {
  double weights = 0;
  double query_channels = 0;
  for (const Stage& stage : network.stages) {
    if (const auto* project = std::get_if<Project>(&stage)) {
      weights += static_cast<double>(project->in.count) * project->out.count;
    } else if (const auto* mixture = std::get_if<Experts>(&stage)) {
      const Expert& expert = mixture->experts.front();
      weights += static_cast<double>(expert.up.rows() + expert.down.columns) * mixture->in.count *
                 mixture->routing.all_chosen();
    } else if (const auto* attend = std::get_if<Attend>(&stage)) {
      const AttentionSpec& spec = attend->attention.spec;
      if (spec.window == 0) query_channels += spec.query_heads * spec.head_dim;
    }
  }
  return query_channels > 0 ? weights / (2 * query_channels) : ModelPlan().attention_parity_tokens;
}

}  // namespace

ModelPlan ModelPlan::Of(const Program& program) {
  const StateLayout layout(program);
  const int64_t largest_state = layout.CanonicalBytes(HasDrafts(program) ? kMaxDecodeTokens : 0);
  const Network* network = NetworkOf(program);
  ModelPlan plan{.slot_bytes = layout.slot_bytes(),
                 .input_bytes = InputBytesPerToken(program),
                 .output_bytes = OutputSizeOf(program, Readout::kOutput).per_token,
                 .logits_bytes = OutputSizeOf(program, Readout::kLastLogits).per_append,
                 .state_bytes = layout.CanonicalBytes(),
                 .offloaded_bytes = RoundUp(largest_state, kStagingAlignment),
                 .network = network != nullptr,
                 .page_bytes = layout.page_bytes(),
                 .pages_per_part = PagesPerPart(layout.page_bytes())};
  if (!layout.kv_caches().empty()) {
    plan.max_context_tokens = network->max_context_tokens;
    plan.attention_parity_tokens = AttentionParityTokens(*network);
    plan.head_guesses = network->mtp ? MtpHead::kGuesses : 0;
  }
  return plan;
}

}  // namespace rondo
