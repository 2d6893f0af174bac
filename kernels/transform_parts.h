// The arithmetic of kernels/transform.h, in fp32. A token's work divides into NumParts(kind)
// independent parts, and Apply has a team do one. Shared by the CPU and CUDA kernels.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numbers>

#include "kernels/gates.h"
#include "kernels/low_rank.h"
#include "kernels/round_up.h"
#include "kernels/team.h"
#include "kernels/transform.h"

namespace rondo::transform {

// The width of a part, in the transforms whose columns are independent of each other.
inline constexpr int kPartColumns = 128;

constexpr int NumParts(const LayerNorm& /*kind*/) { return 1; }
constexpr int NumParts(const Pointwise& kind) { return CeilDiv(kind.columns.count, kPartColumns); }
constexpr int NumParts(const Mix& kind) { return CeilDiv(kind.width, kPartColumns); }
constexpr int NumParts(const Rwkv7Output& kind) { return kind.heads; }
constexpr int NumParts(const MemoryInputs& kind) { return CeilDiv(kind.gate.count, kPartColumns); }
constexpr int NumParts(const Interpolate& kind) {
  return CeilDiv(kind.columns.count, kPartColumns);
}

RONDO_HOST_DEVICE float Evaluate(Pointwise::Function function, float x) {
  if (function == Pointwise::Function::kSigmoid) return Sigmoid(x);
  if (function == Pointwise::Function::kTanh) return tanhf(x);
  return x * erfcf(-x / std::numbers::sqrt2_v<float>) / 2;
}

template <Team T>
class Part {
 public:
  RONDO_HOST_DEVICE Part(DType dtype, std::byte* row, const float* residual,
                         const float* parameters, int index)
      : dtype_(dtype), row_(row), residual_(residual), parameters_(parameters), index_(index) {}

  RONDO_HOST_DEVICE void Apply(const LayerNorm& kind) const {
    const auto [first, count] = kind.columns;
    const Moments moments = MomentsOf(dtype_, At(first), count, kind.epsilon);
    for (int c = T::Member(); c < count; c += T::kSize) {
      Set(first + c, moments.Standardize(Get(first + c)) * parameters_[c] + parameters_[count + c]);
    }
  }

  RONDO_HOST_DEVICE void Apply(const Pointwise& kind) const {
    Share x = GetShare(kind.columns);
    for (float& value : x) value = Evaluate(kind.function, value);
    SetShare(kind.columns, x);
  }

  RONDO_HOST_DEVICE void Apply(const Mix& kind) const {
    for (int i = 0; i < kind.outputs; ++i) {
      Share sums = {};
      for (int j = 0; j < kind.inputs; ++j) {
        const Share weights = ParameterShare((i * kind.inputs + j) * kind.width, kind.width);
        const Share x = GetShare({kind.in[j], kind.width});
        for (int n = 0; n < kShare; ++n) sums[n] += weights[n] * x[n];
      }
      SetShare({kind.out[i], kind.width}, sums);
    }
  }

  RONDO_HOST_DEVICE void Apply(const Interpolate& kind) const {
    Share x = GetShare(kind.columns);
    const Share targets = GetShare({kind.target, kind.columns.count});
    const Share gates = GetShare({kind.gate, kind.columns.count});
    for (int n = 0; n < kShare; ++n) x[n] += (targets[n] - x[n]) * Sigmoid(gates[n]);
    SetShare(kind.columns, x);
  }

  RONDO_HOST_DEVICE void Apply(const Rwkv7Output& kind) const {
    const int values = kind.heads * kind.value_dim;
    const int keys = kind.heads * kind.key_dim;
    const float* weight = parameters_;
    const float* bias = weight + values;
    const float* k_a = bias + values;
    const float* r_k = k_a + keys;

    float bonus = 0;
    const int first_key = index_ * kind.key_dim;
    for (int c = first_key + T::Member(); c < first_key + kind.key_dim; c += T::kSize) {
      const float key = low_rank::AddedKey(Get(kind.key + c), Sigmoid(Get(kind.rate + c)), k_a[c]);
      bonus += Get(kind.query + c) * key * r_k[c];
    }
    bonus = T::Sum(bonus);

    const DType in_dtype = kind.fp32_in ? DType::kFp32 : dtype_;
    const int first = index_ * kind.value_dim;
    const std::byte* in = At(kind.in);
    const Moments moments =
        MomentsOf(in_dtype, in + first * SizeOf(in_dtype), kind.value_dim, kind.epsilon);
    for (int c = first + T::Member(); c < first + kind.value_dim; c += T::kSize) {
      const float normalized = moments.Standardize(T::Load(in_dtype, in, c)) * weight[c] + bias[c];
      Set(kind.out + c, (normalized + bonus * Get(kind.value + c)) * Get(kind.gate + c));
    }
  }

  RONDO_HOST_DEVICE void Apply(const MemoryInputs& kind) const {
    Share gates = GetShare(kind.gate);
    Share values = GetShare({kind.value, kind.gate.count});
    const Share sensitivities = ParameterShare(0, kind.gate.count);
    const float surprise = SurpriseOf(kind);
    for (int n = 0; n < kShare; ++n) gates[n] += sensitivities[n] * surprise;
    for (float& gate : gates) gate = Sigmoid(gate);
    for (float& value : values) value = tanhf(value);
    SetShare(kind.gate, gates);
    SetShare({kind.value, kind.gate.count}, values);
  }

 private:
  // A member's columns of a part. It loads all of them before it stores any, so that a GPU waits
  // for memory once.
  static constexpr int kShare = kPartColumns / T::kSize;
  using Share = std::array<float, kShare>;

  struct Moments {
    constexpr float Standardize(float x) const { return (x - mean) * inverse_deviation; }

    float mean;
    float inverse_deviation;
  };

  // In two passes, which keeps the variance exact beside a large mean.
  static RONDO_HOST_DEVICE Moments MomentsOf(DType dtype, const std::byte* data, int count,
                                             float epsilon) {
    float sum = 0;
    for (int c = T::Member(); c < count; c += T::kSize) sum += T::Load(dtype, data, c);
    const float mean = T::Sum(sum) / static_cast<float>(count);
    float squares = 0;
    for (int c = T::Member(); c < count; c += T::kSize) {
      const float deviation = T::Load(dtype, data, c) - mean;
      squares += deviation * deviation;
    }
    return {mean, 1 / sqrtf(T::Sum(squares) / static_cast<float>(count) + epsilon)};
  }

  RONDO_HOST_DEVICE float SurpriseOf(const MemoryInputs& kind) const {
    constexpr float kLargestError = 10;
    constexpr int kLoads = 16;  // In flight together.
    float errors = 0;
    for (int first = T::Member(); first < kind.predicted.count; first += kLoads * T::kSize) {
      std::array<float, kLoads> actual = {};
      std::array<float, kLoads> predicted = {};
      for (int n = 0; n < kLoads; ++n) {
        const int c = std::min(first + n * T::kSize, kind.predicted.count - 1);
        actual[n] = residual_[c];
        predicted[n] = Get(kind.predicted.first + c);
      }
      for (int n = 0; n < kLoads; ++n) {
        const float miss = actual[n] - predicted[n];
        errors +=
            first + n * T::kSize < kind.predicted.count ? fminf(miss * miss, kLargestError) : 0;
      }
    }
    return T::Sum(errors) / static_cast<float>(kind.predicted.count);
  }

  RONDO_HOST_DEVICE int ColumnOfShare(int n) const {
    return index_ * kPartColumns + n * T::kSize + T::Member();
  }

  // Past the end of the range, a share has zeros.
  template <typename Read>
  RONDO_HOST_DEVICE Share ReadShare(int count, Read read) const {
    Share share;
    for (int n = 0; n < kShare; ++n)
      share[n] = ColumnOfShare(n) < count ? read(ColumnOfShare(n)) : 0;
    return share;
  }

  RONDO_HOST_DEVICE Share GetShare(Columns columns) const {
    return ReadShare(columns.count, [&](int c) { return Get(columns.first + c); });
  }

  RONDO_HOST_DEVICE Share ParameterShare(int first, int count) const {
    return ReadShare(count, [&](int c) { return parameters_[first + c]; });
  }

  RONDO_HOST_DEVICE void SetShare(Columns columns, const Share& share) const {
    for (int n = 0; n < kShare; ++n) {
      if (ColumnOfShare(n) < columns.count) Set(columns.first + ColumnOfShare(n), share[n]);
    }
  }

  RONDO_HOST_DEVICE const std::byte* At(int column) const { return row_ + column * SizeOf(dtype_); }
  RONDO_HOST_DEVICE float Get(int column) const { return T::Load(dtype_, row_, column); }
  RONDO_HOST_DEVICE void Set(int column, float x) const { T::Store(dtype_, x, row_, column); }

  const DType dtype_;
  std::byte* const row_;
  const float* const residual_;
  const float* const parameters_;
  const int index_;
};

}  // namespace rondo::transform
