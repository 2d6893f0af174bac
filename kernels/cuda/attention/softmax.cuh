// The online softmax, on the accumulators of tensor-core products.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/part.cuh"
#include "kernels/cuda/mma/fragments.cuh"

namespace rondo::cuda::attention {

// Hides the keys that a lane's rows, at `positions`, may not see. Their scores are replaced, so
// they may have been NaN.
template <int Keys>
__device__ __forceinline__ void Mask(Accumulator<Keys>& scores, int first_key,
                                     const int (&positions)[2], int window) {
  const unsigned reach = window == 0 ? 1U << 31 : window;
#pragma unroll
  for (int i = 0; i < scores.kValues; ++i) {
    // For a key after the query, the unsigned age wraps around to a huge one.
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

  // Returns zero. An instruction that uses it cannot be scheduled before the last weight has been
  // computed.
  __device__ unsigned LateZero() const { return sum_[0] + sum_[1] < 0; }

  __device__ float Max(int half) const { return max_[half]; }

  // The sum of a whole row's weights. All lanes must call it.
  __device__ float Sum(int half) const {
    const float pair = sum_[half] + __shfl_xor_sync(~0U, sum_[half], 1);
    return pair + __shfl_xor_sync(~0U, pair, 2);
  }

 private:
  float scale_;
  float max_[2] = {kNoScore, kNoScore};
  float sum_[2] = {};  // Over the lane's own columns.
  float decay_[2] = {};
};

}  // namespace rondo::cuda::attention
