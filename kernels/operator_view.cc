#include "kernels/operator_view.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "kernels/round_up.h"

namespace rondo {
namespace {

// Packed parameters are [rate, D, dt_bias], each starting on a 16-byte boundary.
int64_t HeadsPitch(const OperatorSpec& spec) { return RoundUp(spec.value_heads, 4); }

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
          .input_bytes = InputBytesPerToken(spec),
          .output_bytes = OutputBytesPerToken(spec)};
}

std::vector<float> PackParameters(const Operator& op) {
  const OperatorParameters& parameters = op.parameters;
  const int64_t pitch = HeadsPitch(op.spec);
  std::vector<float> packed(2 * pitch);
  std::ranges::transform(parameters.a_log, packed.begin(),
                         [](double a_log) { return static_cast<float>(std::exp(a_log)); });
  std::ranges::copy(parameters.d, packed.begin() + pitch);
  std::ranges::copy(parameters.dt_bias, std::back_inserter(packed));
  return packed;
}

OperatorView ViewOf(const OperatorSpec& spec, const float* parameters) {
  return {.spec = spec,
          .record = RecordLayoutOf(spec),
          .slot = SlotLayoutOf(spec),
          .rate = parameters,
          .dt_bias = parameters + 2 * HeadsPitch(spec),
          .d = parameters + HeadsPitch(spec)};
}

}  // namespace rondo
