// A part is a query's attention over some of its keys, not yet normalised: the weighted sum of
// their values, their largest score, and the sum of their weights. Parts merge as in the online
// softmax.
#pragma once

#include <cfloat>
#include <type_traits>

#include "kernels/cuda/attention/arguments.h"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda::attention {

// Scores are in base 2, and a key's weight is 2^(score - max). Before any key the maximum is
// finite, so that no difference of infinities makes a NaN.
inline constexpr float kNoScore = -FLT_MAX;

// Four channels of a part. In memory (PartFloats) its maximum and sum lie at `totals_at`.
struct Part {
  static constexpr int kChannels = 4;

  static __device__ Part Load(const float* part, int totals_at, int channel) {
    const float2 totals = *reinterpret_cast<const float2*>(part + totals_at);
    return {*reinterpret_cast<const float4*>(part + channel), totals.x, totals.y};
  }

  __device__ void Store(float* part, int totals_at, int channel) const {
    *reinterpret_cast<float4*>(part + channel) = out;
    if (channel == 0) *reinterpret_cast<float2*>(part + totals_at) = {max, sum};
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

  float4 out = {};
  float max = kNoScore;
  float sum = 0;
};

// Four channels of a head's output. It loads their gates at once, so that they are there in time.
template <typename Element>
class Output {
 public:
  __device__ Output(const Arguments& arguments, int row, int head, int channel)
      : to_(arguments.Head<Element>(row, arguments.layer.out, head) + channel),
        gated_(arguments.layer.gate != kNoColumn) {
    if (gated_) gates_ = *reinterpret_cast<Word*>(to_ - arguments.layer.out + arguments.layer.gate);
  }

  // Normalises and gates a part that covers every key.
  __device__ void Write(const Part& part) const {
    const float sums[] = {part.out.x, part.out.y, part.out.z, part.out.w};
    const float inverse_sum = 1 / part.sum;
    Word loaded = gates_;
    // Otherwise the compiler unpacks the gates right after their load, and stalls there.
    asm volatile("" : "+r"(loaded.x), "+r"(loaded.y));
    const auto* gates = reinterpret_cast<const Element*>(&loaded);
    Word word;
#pragma unroll
    for (int i = 0; i < Part::kChannels; ++i) {
      const float gate = gated_ ? QuickSigmoid(static_cast<float>(gates[i])) : 1;
      reinterpret_cast<Element*>(&word)[i] = Element(sums[i] * inverse_sum * gate);
    }
    *reinterpret_cast<Word*>(to_) = word;
  }

 private:
  using Word = std::conditional_t<sizeof(Element) == 2, uint2, uint4>;

  Element* to_;
  bool gated_;
  Word gates_ = {};
};

}  // namespace rondo::cuda::attention
