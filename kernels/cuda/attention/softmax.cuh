// The online softmax, on the accumulators of tensor-core products.
//
// mma and wgmma spread a warp's 16 rows over its lanes alike. Each lane has two rows, 8 apart, and
// in each of them two neighbouring columns of every 8.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/attention/part.cuh"

namespace rondo::cuda::attention {

__device__ __forceinline__ int Lane() { return threadIdx.x % 32; }

// The row of a lane's upper (0) or lower (1) values.
__device__ __forceinline__ int LaneRow(int half) { return half * 8 + Lane() / 4; }

// Of a lane's value i: which of its rows it lies in, and its column.
constexpr int HalfOf(int i) { return i / 2 % 2; }
constexpr int ColumnInFirstLane(int i) { return i / 4 * 8 + i % 2; }
__device__ __forceinline__ int ColumnOf(int i) { return ColumnInFirstLane(i) + Lane() % 4 * 2; }

template <int Columns>
struct Accumulator {
  static constexpr int kValues = Columns / 2;

  __device__ __forceinline__ Accumulator() {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = 0;
  }

  float values[kValues];
};

// The same in 16 bits. Each four pairs are the left operand of a product over 16 columns.
template <int Columns>
struct Operand {
  uint32_t pairs[Columns == 0 ? 1 : Columns / 4];
};

template <typename Element>
__device__ __forceinline__ uint32_t PackPair(float first, float second) {
  if constexpr (std::is_same_v<Element, __half>) {
    return __builtin_bit_cast(uint32_t, __half2_raw(__floats2half2_rn(first, second)));
  } else {
    return __builtin_bit_cast(uint32_t, __nv_bfloat162_raw(__floats2bfloat162_rn(first, second)));
  }
}

template <typename Element, int Columns>
__device__ __forceinline__ Operand<Columns> Round(const Accumulator<Columns>& tile) {
  Operand<Columns> operand;
#pragma unroll
  for (int p = 0; p < Columns / 4; ++p) {
    operand.pairs[p] = PackPair<Element>(tile.values[2 * p], tile.values[2 * p + 1]);
  }
  return operand;
}

// Hides the keys that a lane's rows, at `positions`, may not see. Their scores are replaced, so
// they may have been NaN.
template <int Keys>
__device__ __forceinline__ void Mask(Accumulator<Keys>& scores, int first_key,
                                     const int (&positions)[2], int window) {
  const unsigned reach = window == 0 ? 1U << 31 : window;
#pragma unroll
  for (int i = 0; i < scores.kValues; ++i) {
    // A key in the future wraps around to a great age.
    const unsigned age = positions[HalfOf(i)] - first_key - ColumnOf(0) - ColumnInFirstLane(i);
    if (age >= reach) scores.values[i] = -INFINITY;
  }
}

// A tile whose keys are all hidden changes nothing, to the bit. So a row's result is the same
// whichever rows share its tile of queries.
class Softmax {
 public:
  __device__ explicit Softmax(float scale) : scale_(scale * kLog2E) {}

  // Turns a tile's scores into weights.
  template <int Keys>
  __device__ __forceinline__ void Weigh(Accumulator<Keys>& scores) {
    float most[2] = {scores.values[0], scores.values[2]};
#pragma unroll
    for (int i = 0; i < scores.kValues; ++i) {
      most[HalfOf(i)] = fmaxf(most[HalfOf(i)], scores.values[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      most[half] = fmaxf(most[half], __shfl_xor_sync(~0U, most[half], 1));
      most[half] = fmaxf(most[half], __shfl_xor_sync(~0U, most[half], 2));
      most[half] = fmaxf(max_[half], most[half] * scale_);
      decay_[half] = Exp2(max_[half] - most[half]);
      max_[half] = most[half];
      sum_[half] = __fmul_rn(sum_[half], decay_[half]);  // Never fused, so every copy rounds alike.
    }
#pragma unroll
    for (int i = 0; i < scores.kValues; ++i) {
      scores.values[i] = Exp2(fmaf(scores.values[i], scale_, -max_[HalfOf(i)]));
      sum_[HalfOf(i)] += scores.values[i];
    }
  }

  // Brings the sums of earlier values to the scale of the last weights. Deep in a context few tiles
  // raise a maximum, so there is seldom anything to do.
  template <int Dim>
  __device__ __forceinline__ void Rescale(Accumulator<Dim>& out) const {
    if (__all_sync(~0U, decay_[0] == 1 && decay_[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < out.kValues; ++i) out.values[i] *= decay_[HalfOf(i)];
  }

  // Zero, which a compiler cannot know until the last weight has been computed.
  __device__ unsigned LateZero() const { return sum_[0] + sum_[1] < 0; }

  __device__ float Max(int half) const { return max_[half]; }

  // Of a whole row. All lanes must call it.
  __device__ float Sum(int half) const {
    const float pair = sum_[half] + __shfl_xor_sync(~0U, sum_[half], 1);
    return pair + __shfl_xor_sync(~0U, pair, 2);
  }

 private:
  float scale_;
  float max_[2] = {kNoScore, kNoScore};
  float sum_[2] = {};  // Of the lane's own columns.
  float decay_[2] = {};
};

}  // namespace rondo::cuda::attention
