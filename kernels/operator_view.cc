#include "kernels/operator_view.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/round_up.h"

namespace rondo {
namespace {

// Packed parameters start with the decay rates. A family with a rate for each element of the state
// pads their rows as it does the state's.
struct RateLayout {
  explicit RateLayout(const OperatorSpec& spec) {
    const SlotLayout slot = SlotLayoutOf(spec);
    const bool by_element = HasElementDecay(spec.family);
    columns = by_element ? slot.columns : 1;
    pitch = by_element ? slot.pitch : 1;
    size = RoundUp(by_element ? slot.rows : spec.value_heads, kFloatsPerVector) * pitch;
  }

  int64_t columns;
  int64_t pitch;
  int64_t size;
};

// The other parameters follow as they are, in this order, each from a 16-byte boundary.
constexpr std::pair<std::vector<float> OperatorParameters::*, const float* OperatorView::*>
    kPlainParameters[] = {{&OperatorParameters::d, &OperatorView::d},
                          {&OperatorParameters::dt_bias, &OperatorView::dt_bias},
                          {&OperatorParameters::k_k, &OperatorView::k_k},
                          {&OperatorParameters::k_a, &OperatorView::k_a},
                          {&OperatorParameters::b_bias, &OperatorView::b_bias},
                          {&OperatorParameters::c_bias, &OperatorView::c_bias},
                          {&OperatorParameters::mimo_x, &OperatorView::mimo_x}};

}  // namespace

RecordLayout RecordLayoutOf(const OperatorSpec& spec) {
  const std::vector<InputTensor> inputs = InputTensors(spec);
  const auto offset = [&](Role role) -> int64_t {
    const auto input = std::ranges::find(inputs, role, &InputTensor::role);
    return input == inputs.end() ? 0 : input->offset;
  };
  return {.query = offset(Role::kQuery),
          .key = offset(Role::kKey),
          .value = offset(Role::kValue),
          .gate = offset(Role::kGate),
          .beta = offset(Role::kBeta),
          .rate = offset(Role::kRate),
          .angle = offset(Role::kAngle),
          .input_bytes = InputBytesPerToken(spec),
          .output_bytes = OutputBytesPerToken(spec)};
}

std::vector<float> PackParameters(const Operator& op) {
  const RateLayout rates(op.spec);
  const std::vector<float>& a_log = op.parameters.a_log;
  std::vector<float> packed(rates.size);
  for (int64_t i = 0; i < std::ssize(a_log); ++i) {
    packed[i / rates.columns * rates.pitch + i % rates.columns] =
        static_cast<float>(std::exp(double{a_log[i]}));
  }
  for (const auto& [values, pointer] : kPlainParameters) {
    packed.insert(packed.end(), (op.parameters.*values).begin(), (op.parameters.*values).end());
    packed.resize(RoundUp(std::ssize(packed), kFloatsPerVector));
  }
  return packed;
}

OperatorView ViewOf(const OperatorSpec& spec, const float* parameters) {
  OperatorView view = {
      .spec = spec, .record = RecordLayoutOf(spec), .slot = SlotLayoutOf(spec), .rate = parameters};
  const std::vector<ParameterTensor> tensors = ParameterTensors(spec);
  int64_t offset = RateLayout(spec).size;
  for (const auto& [values, pointer] : kPlainParameters) {
    const auto tensor = std::ranges::find(tensors, values, &ParameterTensor::values);
    if (tensor == tensors.end()) continue;
    view.*pointer = parameters + offset;
    offset += RoundUp(NumElements(tensor->shape), kFloatsPerVector);
  }
  return view;
}

}  // namespace rondo
