#include "kernels/operator.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "kernels/round_up.h"

namespace rondo {
namespace {

constexpr int64_t kTensorAlignment = 16;   // A vector load, and the copy engine's unit.
constexpr int64_t kRecordAlignment = 128;  // A cache line of the GPU.

Shape GateShape(const OperatorSpec& spec) {
  if (HasChannelDecay(spec.family)) return {spec.value_heads, spec.key_dim};
  return {spec.value_heads};
}

int64_t EndOf(const InputTensor& tensor, DType dtype) {
  return tensor.offset + NumElements(tensor.shape) * SizeOf(dtype);
}

}  // namespace

std::string_view NameOf(Family family) {
  constexpr std::string_view kNames[] = {"kda", "gdn", "gla", "simple_gla", "ssd", "diagonal"};
  return kNames[static_cast<int>(family)];
}

float DefaultQueryScale(Family family, int key_dim) {
  if (family == Family::kSsd || family == Family::kDiagonal) return 1;
  return static_cast<float>(1 / std::sqrt(key_dim));
}

int64_t NumElements(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::vector<InputTensor> InputTensors(const OperatorSpec& spec) {
  std::vector<InputTensor> tensors;
  const auto add = [&](std::string_view name, Role role, Shape shape) -> InputTensor& {
    const int64_t end = tensors.empty() ? 0 : EndOf(tensors.back(), spec.dtype);
    return tensors.emplace_back(name, role, std::move(shape), RoundUp(end, kTensorAlignment));
  };

  if (spec.family == Family::kDiagonal) {
    InputTensor& gate = add("g", Role::kGate, {spec.width});
    gate.min = 0;
    gate.max = 1;
    add("m", Role::kValue, {spec.width});
    return tensors;
  }

  const bool ssd = spec.family == Family::kSsd;
  add(ssd ? "C" : "q", Role::kQuery, {spec.key_heads, spec.key_dim});
  add(ssd ? "B" : "k", Role::kKey, {spec.key_heads, spec.key_dim});
  add(ssd ? "x" : "v", Role::kValue, {spec.value_heads, spec.value_dim});
  InputTensor& gate = add(ssd ? "dt" : "g", Role::kGate, GateShape(spec));
  if (!ssd && spec.gate == Gate::kLog) gate.max = 0;
  if (HasDeltaRule(spec.family)) add("beta", Role::kBeta, {spec.value_heads});
  return tensors;
}

int64_t InputBytesPerToken(const OperatorSpec& spec) {
  return RoundUp(EndOf(InputTensors(spec).back(), spec.dtype), kRecordAlignment);
}

Shape OutputShape(const OperatorSpec& spec) {
  if (spec.family == Family::kDiagonal) return {spec.width};
  return {spec.value_heads, spec.value_dim};
}

int64_t OutputBytesPerToken(const OperatorSpec& spec) {
  return NumElements(OutputShape(spec)) * SizeOf(spec.dtype);
}

Shape StateShape(const OperatorSpec& spec) {
  if (spec.family == Family::kDiagonal) return {spec.width};
  return {spec.value_heads, spec.value_dim, spec.key_dim};
}

int64_t StateBytes(const OperatorSpec& spec) {
  return NumElements(StateShape(spec)) * SizeOf(DType::kFp32);
}

std::vector<ParameterTensor> ParameterTensors(const OperatorSpec& spec) {
  const bool ssd = spec.family == Family::kSsd;
  if (!ssd && spec.gate == Gate::kLog) return {};
  std::vector<ParameterTensor> tensors = {
      {"A_log", {spec.value_heads}, &OperatorParameters::a_log},
      {"dt_bias", GateShape(spec), &OperatorParameters::dt_bias},
  };
  if (ssd) tensors.push_back({"D", {spec.value_heads}, &OperatorParameters::d});
  return tensors;
}

}  // namespace rondo
