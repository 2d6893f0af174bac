// The arithmetic of kernels/transform.h, in fp32. A token's work divides into NumParts(kind)
// independent parts, and Apply has a team do one. Shared by the CPU and CUDA kernels.
#pragma once

#include <cmath>
#include <cstddef>
#include <numbers>

#include "kernels/gates.h"
#include "kernels/low_rank.h"
#include "kernels/round_up.h"
#include "kernels/team.h"
#include "kernels/transform.h"

namespace rondo::transform {

// Of a part, where columns stand alone.
inline constexpr int kPartColumns = 128;

constexpr int NumParts(const LayerNorm& /*kind*/) { return 1; }
constexpr int NumParts(const Pointwise& kind) { return CeilDiv(kind.columns.count, kPartColumns); }
constexpr int NumParts(const Mix& kind) { return CeilDiv(kind.width, kPartColumns); }
constexpr int NumParts(const Rwkv7Output& kind) { return kind.heads; }
constexpr int NumParts(const SurpriseGate& kind) { return CeilDiv(kind.gate.count, kPartColumns); }
constexpr int NumParts(const Interpolate& kind) {
  return CeilDiv(kind.columns.count, kPartColumns);
}

template <Team T>
class Part {
 public:
  RONDO_HOST_DEVICE Part(DType dtype, std::byte* row, const float* parameters, int index)
      : dtype_(dtype), row_(row), parameters_(parameters), index_(index) {}

  RONDO_HOST_DEVICE void Apply(const LayerNorm& kind) const {
    const auto [first, count] = kind.columns;
    const Moments moments = MomentsOf(dtype_, At(first), count, kind.epsilon);
    for (int c = T::Member(); c < count; c += T::kSize) {
      Set(first + c, moments.Standardize(Get(first + c)) * parameters_[c] + parameters_[count + c]);
    }
  }

  RONDO_HOST_DEVICE void Apply(const Pointwise& kind) const {
    for (int c = Begin(); c < End(kind.columns.count); c += T::kSize) {
      Set(kind.columns.first + c, Evaluate(kind.function, Get(kind.columns.first + c)));
    }
  }

  RONDO_HOST_DEVICE void Apply(const Mix& kind) const {
    for (int c = Begin(); c < End(kind.width); c += T::kSize) {
      for (int i = 0; i < kind.outputs; ++i) {
        float sum = 0;
        for (int j = 0; j < kind.inputs; ++j) {
          sum += parameters_[(i * kind.inputs + j) * kind.width + c] * Get(kind.in[j] + c);
        }
        Set(kind.out[i] + c, sum);
      }
    }
  }

  RONDO_HOST_DEVICE void Apply(const Interpolate& kind) const {
    for (int c = Begin(); c < End(kind.columns.count); c += T::kSize) {
      const float x = Get(kind.columns.first + c);
      Set(kind.columns.first + c, x + (Get(kind.target + c) - x) * Sigmoid(Get(kind.gate + c)));
    }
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

  RONDO_HOST_DEVICE void Apply(const SurpriseGate& kind) const {
    constexpr float kLargestError = 10;
    float errors = 0;
    for (int c = T::Member(); c < kind.actual.count; c += T::kSize) {
      const float miss = Get(kind.actual.first + c) - Get(kind.predicted + c);
      errors += fminf(miss * miss, kLargestError);
    }
    const float surprise = T::Sum(errors) / static_cast<float>(kind.actual.count);
    for (int c = Begin(); c < End(kind.gate.count); c += T::kSize) {
      Set(kind.gate.first + c, Sigmoid(Get(kind.gate.first + c) + parameters_[c] * surprise));
    }
  }

 private:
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

  static RONDO_HOST_DEVICE float Evaluate(Pointwise::Function function, float x) {
    if (function == Pointwise::Function::kSigmoid) return Sigmoid(x);
    if (function == Pointwise::Function::kTanh) return tanhf(x);
    return x * erfcf(-x / std::numbers::sqrt2_v<float>) / 2;
  }

  // The member's first column of a part of kPartColumns, and the end of that part.
  RONDO_HOST_DEVICE int Begin() const { return index_ * kPartColumns + T::Member(); }
  RONDO_HOST_DEVICE int End(int columns) const {
    const int end = (index_ + 1) * kPartColumns;
    return end < columns ? end : columns;
  }

  RONDO_HOST_DEVICE const std::byte* At(int column) const { return row_ + column * SizeOf(dtype_); }
  RONDO_HOST_DEVICE float Get(int column) const { return T::Load(dtype_, row_, column); }
  RONDO_HOST_DEVICE void Set(int column, float x) const { T::Store(dtype_, x, row_, column); }

  const DType dtype_;
  std::byte* const row_;
  const float* const parameters_;
  const int index_;
};

}  // namespace rondo::transform
