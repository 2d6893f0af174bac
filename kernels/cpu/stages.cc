#include "kernels/cpu/stages.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/vectors.h"
#include "kernels/gates.h"
#include "kernels/operator_view.h"

namespace rondo::cpu {
namespace {

float Activate(Activation activation, float x) {
  if (activation == Activation::kSilu) return x * Sigmoid(x);
  if (activation == Activation::kSigmoid) return Sigmoid(x);
  return activation == Activation::kRelu && x < 0 ? 0 : x;
}

}  // namespace

std::vector<float> Rows::Read(int64_t first_token, int64_t tokens, Columns columns) const {
  std::vector<float> values(tokens * columns.count);
  for (int64_t i = 0; i < tokens; ++i) {
    Widen(dtype, At(first_token + i, columns.first),
          std::span(values).subspan(i * columns.count, columns.count));
  }
  return values;
}

void Rows::Write(int64_t token, Columns columns, std::span<const float> values) const {
  Narrow(dtype, values, At(token, columns.first));
}

std::vector<float> ReadWindow(const Window& window, const Segment& segment, float* pool) {
  const int64_t columns = window.columns;
  std::vector<float> values(window.length * columns);
  if (segment.read_slot != kNoSlot) {
    std::copy_n(StateIn(pool, segment.read_slot) + window.offset + segment.window_start * columns,
                values.size(), values.begin());
  }
  return values;
}

std::vector<float> SlideWindow(const Window& window, const Segment& segment, float* pool,
                               const Rows& rows, Columns columns) {
  std::vector<float> values = ReadWindow(window, segment, pool);
  const std::vector<float> added = rows.Read(segment.first_token, segment.num_tokens, columns);
  values.insert(values.end(), added.begin(), added.end());
  std::ranges::copy(std::span(values).subspan(segment.draft ? 0 : added.size()),
                    StateIn(pool, segment.write_slot) + window.offset);
  return values;
}

void RmsNorm(std::span<float> values, std::span<const float> weight, float epsilon) {
  double squares = 0;
  for (const double x : values) squares += x * x;
  const auto scale = static_cast<float>(1 / std::sqrt(squares / values.size() + epsilon));
  for (size_t i = 0; i < values.size(); ++i) values[i] = weight[i] * (values[i] * scale);
}

void Apply(const Normalize& stage, const Rows& rows, int64_t token, std::span<float> residual) {
  if (stage.addend) {
    const std::vector<float> addend = rows.Read(token, 1, *stage.addend);
    for (size_t i = 0; i < residual.size(); ++i) residual[i] += stage.addend_scale * addend[i];
  }
  std::vector<float> values(residual.begin(), residual.end());
  if (!stage.weight.empty()) RmsNorm(values, stage.weight, stage.epsilon);
  rows.Write(token, stage.out, values);
}

void Apply(const Convolve& stage, const Rows& rows, int64_t token, std::span<const float> inputs) {
  std::vector<float> values = stage.bias;
  for (size_t tap = 0; tap < inputs.size(); tap += values.size()) {
    for (size_t i = 0; i < values.size(); ++i) values[i] += stage.weight[tap + i] * inputs[tap + i];
  }
  for (float& x : values) x = Activate(stage.activation, x);
  rows.Write(token, stage.out, values);
}

void Apply(const Modulate& stage, const Rows& rows, int64_t token) {
  std::vector<float> values = rows.Read(token, 1, stage.in);
  const auto normalize = [&] {
    for (size_t first = 0; first < values.size(); first += stage.group) {
      RmsNorm(std::span(values).subspan(first, stage.group),
              std::span(stage.weight).subspan(first, stage.group), stage.epsilon);
    }
  };
  if (stage.norm == GateNorm::kBeforeGate) normalize();
  if (stage.gate) {
    const std::vector<float> gate = rows.Read(token, 1, *stage.gate);
    for (size_t i = 0; i < values.size(); ++i) values[i] *= Activate(stage.activation, gate[i]);
  }
  if (stage.norm == GateNorm::kAfterGate) normalize();
  rows.Write(token, stage.out, values);
}

void Apply(const LogSigmoid& stage, const Rows& rows, int64_t token) {
  std::vector<float> values = rows.Read(token, 1, stage.columns);
  for (float& x : values) x = std::max(-stage.scale * Softplus(-x), stage.least);
  rows.Write(token, stage.columns, values);
}

void Apply(const Scale& stage, const Rows& rows, int64_t token) {
  std::vector<float> values = rows.Read(token, 1, stage.columns);
  for (size_t i = 0; i < values.size(); ++i) values[i] *= stage.factors[i];
  rows.Write(token, stage.columns, values);
}

}  // namespace rondo::cpu
