#include "server/backend/program.h"

namespace rondo {

const Network* NetworkOf(const Program& program) {
  const auto* network = std::get_if<std::shared_ptr<const Network>>(&program);
  return network == nullptr ? nullptr : network->get();
}

std::optional<Family> FamilyOf(const Program& program) {
  const Network* network = NetworkOf(program);
  if (network == nullptr) return std::get<Operator>(program).spec.family;
  for (const Stage& stage : network->stages) {
    if (const auto* recur = std::get_if<Recur>(&stage)) return recur->op.spec.family;
  }
  return std::nullopt;
}

std::vector<AttentionSpec> AttentionLayersOf(const Network& network) {
  std::vector<AttentionSpec> layers;
  for (const Stage& stage : network.stages) {
    if (const auto* attend = std::get_if<Attend>(&stage)) layers.push_back(attend->attention.spec);
  }
  return layers;
}

size_t LastStatefulStage(const Network& network) {
  size_t last = 0;
  for (size_t index = 0; index < network.stages.size(); ++index) {
    const Stage& stage = network.stages[index];
    if (std::holds_alternative<Convolve>(stage) || std::holds_alternative<Recur>(stage) ||
        std::holds_alternative<Attend>(stage)) {
      last = index;
    }
  }
  return last;
}

bool HasDrafts(const Program& program) {
  const Network* network = NetworkOf(program);
  return network != nullptr ? network->drafts : std::get<Operator>(program).spec.drafts;
}

int64_t InputBytesPerToken(const Program& program) {
  const Network* network = NetworkOf(program);
  if (network == nullptr) return InputBytesPerToken(std::get<Operator>(program).spec);
  if (network->vocabulary) return sizeof(int32_t);
  return network->input.count * SizeOf(network->dtype);
}

OutputSize OutputSize::Of(Readout readout, int64_t output_bytes, int64_t logits_bytes) {
  if (readout == Readout::kOutput) return {.per_token = output_bytes};
  if (readout == Readout::kNone || logits_bytes == 0) return {};
  if (readout == Readout::kLogProbabilities) return {.per_token = SizeOf(DType::kFp32)};
  if (readout == Readout::kScoredTokens) return {.per_token = sizeof(ScoredToken)};
  return {.per_append = logits_bytes};
}

OutputSize OutputSizeOf(const Program& program, Readout readout) {
  const Network* network = NetworkOf(program);
  if (network == nullptr) {
    return {.per_token = OutputBytesPerToken(std::get<Operator>(program).spec)};
  }
  const int64_t logits = network->vocabulary ? network->vocabulary->head.rows() : 0;
  return OutputSize::Of(readout, network->output.count * SizeOf(network->dtype),
                        logits * SizeOf(DType::kFp32));
}

}  // namespace rondo
