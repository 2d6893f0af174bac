#include "kernels/cpu/stages.h"

#include <algorithm>
#include <cmath>
#include <variant>

#include "kernels/cpu/team.h"
#include "kernels/cpu/vectors.h"
#include "kernels/gates.h"
#include "kernels/operator_view.h"
#include "kernels/transform_parts.h"

namespace rondo::cpu {
namespace {

void Activate(Activation activation, std::span<float> values) {
  if (activation == Activation::kRelu) {
    for (float& x : values) x = x < 0 ? 0 : x;
  } else if (activation != Activation::kIdentity) {
    ApplySigmoid(values, /*times_x=*/activation == Activation::kSilu);
  }
}

}  // namespace

std::vector<float> Rows::Read(int64_t first_token, int64_t tokens, Columns columns) const {
  std::vector<float> values(tokens * columns.count);
  for (int64_t i = 0; i < tokens; ++i) {
    Read(first_token + i, columns, std::span(values).subspan(i * columns.count, columns.count));
  }
  return values;
}

void Rows::Read(int64_t token, Columns columns, std::span<float> values) const {
  Widen(dtype, At(token, columns.first), values);
}

void Rows::Write(int64_t token, Columns columns, std::span<const float> values) const {
  Narrow(dtype, values, At(token, columns.first));
}

std::vector<float> ReadWindow(const Window& window, const Segment& segment, float* pool) {
  const int64_t columns = window.columns;
  std::vector<float> values(window.length * columns);
  if (segment.read_slot != kNoSlot) {
    std::copy_n(StateIn(pool, segment.read_slot) + window.offset + segment.journal_length * columns,
                values.size(), values.begin());
  }
  return values;
}

std::vector<float> SlideWindow(const Window& window, const Segment& segment, float* pool,
                               const Rows& rows, Columns columns) {
  std::vector<float> values = ReadWindow(window, segment, pool);
  const size_t kept = values.size();
  values.resize(kept + int64_t{segment.num_tokens} * columns.count);
  for (int64_t i = 0; i < segment.num_tokens; ++i) {
    rows.Read(segment.first_token + i, columns,
              std::span(values).subspan(kept + i * columns.count, columns.count));
  }
  const int64_t first = segment.FirstWindowRow(window.length);
  std::ranges::copy(std::span(values).subspan(first * columns.count),
                    StateIn(pool, segment.write_slot) + window.offset +
                        (first + segment.WindowShift()) * columns.count);
  return values;
}

void RmsNorm(std::span<float> values, std::span<const float> weight, float epsilon) {
  const double squares = SumOfSquares(values);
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
    AddProducts(&stage.weight[tap], &inputs[tap], values);
  }
  Activate(stage.activation, values);
  rows.Write(token, stage.out, values);
}

void Apply(const Modulate& stage, const Rows& rows, int64_t token) {
  std::vector<float> values(stage.in.count);
  Widen(stage.fp32_in ? DType::kFp32 : rows.dtype, rows.At(token, stage.in.first), values);
  const auto normalize = [&] {
    for (size_t first = 0; first < values.size(); first += stage.group) {
      RmsNorm(std::span(values).subspan(first, stage.group),
              std::span(stage.weight).subspan(first, stage.group), stage.epsilon);
    }
  };
  if (stage.norm == GateNorm::kBeforeGate) normalize();
  if (stage.gate) {
    std::vector<float> gate = rows.Read(token, 1, *stage.gate);
    Activate(stage.activation, gate);
    for (size_t i = 0; i < values.size(); ++i) values[i] *= gate[i];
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

void Apply(const Transform& stage, const Rows& rows, int64_t token,
           std::span<const float> residual) {
  const auto apply = [&](const auto& kind) {
    for (int part = 0; part < transform::NumParts(kind); ++part) {
      transform::Part<ThreadTeam>(rows.dtype, rows.At(token, 0), residual.data(),
                                  stage.parameters.data(), part)
          .Apply(kind);
    }
  };
  std::visit(apply, stage.kind);
}

}  // namespace rondo::cpu
