#include "kernels/operator.h"

#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "kernels/round_up.h"

namespace rondo {
namespace {

constexpr int64_t kTensorAlignment = 16;   // A vector load, and TMA's unit.
constexpr int64_t kRecordAlignment = 128;  // A cache line of the GPU.

Shape GateShape(const OperatorSpec& spec) {
  if (HasChannelDecay(spec.family)) return {spec.value_heads, spec.key_dim};
  if (HasElementDecay(spec.family)) return {spec.value_heads, spec.value_dim};
  return {spec.value_heads};
}

int64_t EndOf(const InputTensor& tensor, DType dtype) {
  return tensor.offset + NumElements(tensor.shape) * SizeOf(dtype);
}

// Puts the rank in front of a shape, if the operator is multi-input.
Shape ForEachReadout(const OperatorSpec& spec, Shape shape) {
  if (spec.mimo_rank > 0) shape.insert(shape.begin(), spec.mimo_rank);
  return shape;
}

// What a family calls its inputs, in the order of Role up to kBeta.
std::array<std::string_view, 5> InputNames(Family family) {
  if (IsStateSpace(family)) return {"C", "B", "x", "dt", "trap"};
  if (ErasesAndAdds(family)) return {"r", "k", "v", "w", "a"};
  return {"q", "k", "v", "g", "beta"};
}

}  // namespace

std::string_view NameOf(Gate gate) {
  constexpr std::string_view kNames[] = {"log", "softplus", "bounded", "sigmoid", "heavy_tail"};
  return kNames[static_cast<int>(gate)];
}

std::vector<Gate> GatesOf(Family family) {
  if (HasDeltaRule(family)) return {Gate::kLog, Gate::kSoftplus, Gate::kBounded};
  if (ErasesAndAdds(family)) return {Gate::kLog, Gate::kSigmoid};
  if (IsTrapezoidal(family)) return {Gate::kSoftplus, Gate::kHeavyTail};
  return {};
}

float DefaultQueryScale(Family family, int key_dim) {
  if (IsStateSpace(family) || HasVectorState(family) || ErasesAndAdds(family)) return 1;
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

  if (HasVectorState(spec.family)) {
    InputTensor& gate = add("g", Role::kGate, {spec.width});
    gate.min = 0;
    gate.max = 1;
    add("m", Role::kValue, {spec.width});
    return tensors;
  }

  const auto [query, key, value, gate, beta] = InputNames(spec.family);
  add(query, Role::kQuery, ForEachReadout(spec, {spec.key_heads, spec.key_dim}));
  add(key, Role::kKey, ForEachReadout(spec, {spec.key_heads, spec.key_dim}));
  add(value, Role::kValue, {spec.value_heads, spec.value_dim});
  add(gate, Role::kGate, GateShape(spec));
  if (!IsStateSpace(spec.family) && spec.gate == Gate::kLog) tensors.back().max = 0;
  if (!HasBeta(spec.family)) return tensors;

  add(beta, Role::kBeta, ErasesAndAdds(spec.family) ? GateShape(spec) : Shape{spec.value_heads});
  if (spec.beta_as_given) {
    tensors.back().min = 0;
    tensors.back().max = HasDeltaRule(spec.family) ? 2 : 1;
  }
  if (IsTrapezoidal(spec.family)) {
    add("A", Role::kRate, {spec.value_heads});
    add("angles", Role::kAngle, {spec.angles});
  }
  return tensors;
}

int64_t InputBytesPerToken(const OperatorSpec& spec) {
  return RoundUp(EndOf(InputTensors(spec).back(), spec.dtype), kRecordAlignment);
}

Shape OutputShape(const OperatorSpec& spec) {
  if (HasVectorState(spec.family)) return {spec.width};
  return ForEachReadout(spec, {spec.value_heads, spec.value_dim});
}

int64_t OutputBytesPerToken(const OperatorSpec& spec) {
  return NumElements(OutputShape(spec)) * SizeOf(spec.dtype);
}

Shape StateShape(const OperatorSpec& spec) {
  if (HasVectorState(spec.family)) return {spec.width};
  return {spec.value_heads, spec.value_dim, spec.key_dim};
}

std::optional<CarryShapes> CarryShapesOf(const OperatorSpec& spec) {
  if (!IsTrapezoidal(spec.family)) return std::nullopt;
  return CarryShapes{.keys = {spec.value_heads, spec.readouts(), spec.key_dim},
                     .values = {spec.value_heads, spec.readouts(), spec.value_dim},
                     .angles = {spec.value_heads, spec.angles}};
}

int64_t StateFloats(const OperatorSpec& spec) {
  int64_t floats = NumElements(StateShape(spec));
  if (const std::optional<CarryShapes> carry = CarryShapesOf(spec)) {
    floats += NumElements(carry->keys) + NumElements(carry->values) + NumElements(carry->angles);
  }
  return floats;
}

int64_t StateBytes(const OperatorSpec& spec) { return StateFloats(spec) * SizeOf(DType::kFp32); }

std::vector<ParameterTensor> ParameterTensors(const OperatorSpec& spec) {
  if (ErasesAndAdds(spec.family)) {
    return {{"k_k", GateShape(spec), &OperatorParameters::k_k},
            {"k_a", GateShape(spec), &OperatorParameters::k_a}};
  }
  if (const std::optional<CarryShapes> carry = CarryShapesOf(spec)) {
    std::vector<ParameterTensor> tensors = {
        {"dt_bias", GateShape(spec), &OperatorParameters::dt_bias},
        {"D", GateShape(spec), &OperatorParameters::d},
        {"B_bias", carry->keys, &OperatorParameters::b_bias},
        {"C_bias", carry->keys, &OperatorParameters::c_bias}};
    if (spec.mimo_rank > 0) {
      tensors.push_back({"mimo_x", carry->values, &OperatorParameters::mimo_x});
    }
    return tensors;
  }
  const bool state_space = IsStateSpace(spec.family);
  if (!state_space && spec.gate == Gate::kLog) return {};
  std::vector<ParameterTensor> tensors = {
      {"A_log", HasElementDecay(spec.family) ? StateShape(spec) : Shape{spec.value_heads},
       &OperatorParameters::a_log},
      {"dt_bias", GateShape(spec), &OperatorParameters::dt_bias},
  };
  if (state_space) tensors.push_back({"D", GateShape(spec), &OperatorParameters::d});
  return tensors;
}

}  // namespace rondo
