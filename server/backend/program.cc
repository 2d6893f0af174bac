#include "server/backend/program.h"

#include "server/backend/slot_map.h"

namespace rondo {

const Network* NetworkOf(const Program& program) {
  const auto* network = std::get_if<std::shared_ptr<const Network>>(&program);
  return network == nullptr ? nullptr : network->get();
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

OutputSize OutputSizeOf(const Program& program, Readout readout) {
  const Network* network = NetworkOf(program);
  if (network == nullptr)
    return {.per_token = OutputBytesPerToken(std::get<Operator>(program).spec)};
  if (readout == Readout::kOutput) {
    return {.per_token = network->output.count * SizeOf(network->dtype)};
  }
  if (readout == Readout::kNone || !network->vocabulary) return {};
  if (readout == Readout::kLogProbabilities) return {.per_token = SizeOf(DType::kFp32)};
  return {.per_append = network->vocabulary->head.rows() * SizeOf(DType::kFp32)};
}

int64_t SlotBytes(const Program& program) { return SlotMapOf(program).size * SizeOf(DType::kFp32); }

std::vector<StateTensor> StateTensors(const Program& program, int draft_tokens) {
  const SlotMap map = SlotMapOf(program);
  std::vector<StateTensor> tensors;
  tensors.reserve(map.recurrences.size() + map.windows.size());
  for (const auto& [name, spec, offset] : map.recurrences)
    tensors.push_back({name, StateShape(spec)});
  for (const auto& [name, length, columns, offset] : map.windows) {
    tensors.push_back({name, {length, columns}});
  }
  if (draft_tokens == 0) return tensors;

  for (const auto& [name, spec, offset] : map.recurrences) {
    if (spec.family == Family::kDiagonal) {
      tensors.push_back({name + ".draft_states", {draft_tokens, spec.width}});
      continue;
    }
    const int decays = HasChannelDecay(spec.family) ? spec.key_dim : 1;
    tensors.push_back({name + ".draft_keys", {draft_tokens, spec.key_heads, spec.key_dim}});
    tensors.push_back({name + ".draft_decays", {draft_tokens, spec.value_heads, decays}});
    tensors.push_back({name + ".draft_updates", {draft_tokens, spec.value_heads, spec.value_dim}});
  }
  for (const auto& [name, length, columns, offset] : map.windows) {
    tensors.push_back({name + ".draft_rows", {draft_tokens, columns}});
  }
  return tensors;
}

int64_t StateBytes(const Program& program, int draft_tokens) {
  int64_t elements = 0;
  for (const StateTensor& tensor : StateTensors(program, draft_tokens)) {
    elements += NumElements(tensor.shape);
  }
  return elements * SizeOf(DType::kFp32);
}

}  // namespace rondo
