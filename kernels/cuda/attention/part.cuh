// Attention over some of a query's keys, in a form that merges with that over the others.
#pragma once

#include <cfloat>

#include "kernels/cuda/attention/arguments.h"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda::attention {

// Scores are in base 2, and a key's weight is 2^(score - max). Before any key the maximum is
// finite, so that no difference of infinities makes a NaN.
inline constexpr float kNoScore = -FLT_MAX;

// Four channels of a part. PartFloats describes a whole one in memory.
struct Part {
  static constexpr int kChannels = 4;

  static __device__ Part Load(const float* part, int dim, int channel) {
    const float2 totals = *reinterpret_cast<const float2*>(part + dim);
    return {*reinterpret_cast<const float4*>(part + channel), totals.x, totals.y};
  }

  __device__ void Store(float* part, int dim, int channel) const {
    *reinterpret_cast<float4*>(part + channel) = out;
    if (channel == 0) *reinterpret_cast<float2*>(part + dim) = {max, sum};
  }

  __device__ void Merge(const Part& other) {
    const float merged_max = fmaxf(max, other.max);
    const float mine = Exp2(max - merged_max);
    const float theirs = Exp2(other.max - merged_max);
    const auto mix = [&](float a, float b) { return fmaf(a, mine, b * theirs); };
    *this = {{mix(out.x, other.out.x), mix(out.y, other.out.y), mix(out.z, other.out.z),
              mix(out.w, other.out.w)},
             merged_max,
             mix(sum, other.sum)};
  }

  // Once the part covers every key: normalises and gates it, and writes the output.
  template <typename Element>
  __device__ void Finish(const Arguments& arguments, int row, int head, int channel) const {
    const AttentionLayer& layer = arguments.layer;
    float values[kChannels] = {out.x, out.y, out.z, out.w};
    if (layer.gate != kNoColumn) {
      const Element* gates = arguments.Head<Element>(row, layer.gate, head) + channel;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) values[i] *= QuickSigmoid(static_cast<float>(gates[i]));
    }
    Element* to = arguments.Head<Element>(row, layer.out, head) + channel;
    const float inverse_sum = 1 / sum;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) to[i] = Element(values[i] * inverse_sum);
  }

  float4 out = {};
  float max = kNoScore;
  float sum = 0;
};

}  // namespace rondo::cuda::attention
