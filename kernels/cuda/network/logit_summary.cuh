// Sort keys of tokens, and the LogitSummary of a range of logits.
//
// A token's key has its logit in the high half and its complemented id in the low half, so keys
// order tokens from the least likely up, and no two are equal.
#pragma once

#include <cstdint>

#include "kernels/cuda/network/predict.h"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda {

using Key = uint64_t;
inline constexpr Key kIdBits = 0xffffffff;
inline constexpr uint32_t kSignBit = 0x80000000;

// The least key that a token with this logit can have.
__device__ inline Key FloorOf(float logit) {
  const uint32_t bits = __float_as_uint(__fadd_rn(logit, 0));  // Makes -0 equal to 0.
  return Key{(bits & kSignBit) != 0 ? ~bits : bits | kSignBit} << 32;
}
__device__ inline Key KeyOf(float logit, int id) {
  return FloorOf(logit) | ~static_cast<uint32_t>(id);
}
__device__ inline int IdOf(Key key) { return static_cast<int>(~static_cast<uint32_t>(key)); }
__device__ inline float LogitOf(Key key) {
  const auto bits = static_cast<uint32_t>(key >> 32);
  return __uint_as_float((bits & kSignBit) != 0 ? bits ^ kSignBit : ~bits);
}

struct Larger {
  __device__ Key operator()(Key a, Key b) const { return a > b ? a : b; }
};

// Summarises LogitSummary::kLogits logits from `first` on, or fewer at the vocabulary's end.
// quad_at(offset) gives four of them.
template <typename QuadAt>
__device__ __forceinline__ LogitSummary Summarize(int first, int vocabulary, QuadAt quad_at) {
  const int count = min(LogitSummary::kLogits, vocabulary - first);
  const auto for_each = [&](auto visit) {
    int offset = 0;
#pragma unroll 4
    for (; offset + 4 <= count; offset += 4) {
      const Quad quad = quad_at(offset);
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(offset + i, quad[i]);
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (offset + i < count) visit(offset + i, quad_at(offset)[i]);
    }
  };
  float largest = -INFINITY;
  float zero = 0;  // NaN unless all are finite.
  for_each([&](int /*offset*/, float logit) {
    largest = fmaxf(largest, logit);
    zero = __fmaf_rn(logit, 0, zero);
  });
  int best = LogitSummary::kLogits;
  float mass = zero;
  for_each([&](int offset, float logit) {
    if (logit == largest) best = min(best, offset);
    mass += Exp2(__fsub_rn(logit, largest) * kLog2E);
  });
  return {KeyOf(largest, first + best), mass};
}

}  // namespace rondo::cuda
