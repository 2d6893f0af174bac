// Top-k routing of one token by one warp, in fp32, as kernels/routing.h defines it. Also the RMS
// norm of the experts' input, where that was deferred.
#pragma once

#include "kernels/cuda/experts/arguments.h"
#include "kernels/cuda/strip.cuh"
#include "kernels/cuda/team.cuh"

namespace rondo::cuda::experts {

__device__ __forceinline__ const float* LogitsOf(const RouteArguments& arguments, int token) {
  return reinterpret_cast<const float*>(arguments.logits.data) + token * arguments.logits.stride;
}

// A score's key is an integer that compares as the score does, with NaN as minus infinity.
// kExcluded is below every key.
constexpr uint32_t kExcluded = 0;

__device__ __forceinline__ uint32_t KeyOf(float value) {
  const uint32_t bits = __float_as_uint(fmaxf(value + 0.0F, -INFINITY));  // -0 is 0.
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

__device__ __forceinline__ float ValueOf(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key ^ 1U << 31 : ~key);
}

__device__ __forceinline__ float ExactSigmoid(float x) { return 1 / (1 + expf(-x)); }

// A token's experts. Lane l has experts l, l + 32 and so on, PerLane of them.
template <int PerLane>
class Candidates {
 public:
  struct Best {
    uint32_t key;
    int expert;
  };

  __device__ Candidates(const Routing& routing, const float* logits, const float* bias) {
    const bool sigmoid = routing.scoring == Scoring::kSigmoid;
    // All loads come first, so that they are in flight together.
    float biases[PerLane] = {};
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const int expert = min(ExpertAt(i), routing.experts - 1);
      keys_[i] = __float_as_uint(__ldcg(logits + expert));
      if (bias != nullptr) biases[i] = bias[expert];
    }
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const bool present = ExpertAt(i) < routing.experts;
      float value = __uint_as_float(keys_[i]);
      if (sigmoid) value = ExactSigmoid(value);
      keys_[i] = present ? KeyOf(value + biases[i]) : kExcluded;
    }
    if (routing.groups > 1) ExcludeWeakGroups(routing);
  }

  // Returns the best of the experts that are left, and removes it.
  __device__ Best TakeBest() {
    const Best best = FindBest([](int /*expert*/) { return true; });
    Exclude([&](int expert) { return expert == best.expert; });
    return best;
  }

 private:
  template <typename Competes>
  __device__ Best FindBest(Competes competes) const {
    const auto key_at = [&](int i) { return competes(ExpertAt(i)) ? keys_[i] : kExcluded; };
    uint32_t key = kExcluded;
#pragma unroll
    for (int i = 0; i < PerLane; ++i) key = max(key, key_at(i));
    key = __reduce_max_sync(~0U, key);
    int expert = kMaxExperts;
#pragma unroll
    for (int i = PerLane - 1; i >= 0; --i) expert = key_at(i) == key ? ExpertAt(i) : expert;
    return {key, __reduce_min_sync(~0U, expert)};
  }

  template <typename Excludes>
  __device__ void Exclude(Excludes excludes) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) keys_[i] = excludes(ExpertAt(i)) ? kExcluded : keys_[i];
  }

  __device__ void ExcludeWeakGroups(const Routing& routing) {
    const int lane = threadIdx.x % 32;
    const int size = routing.experts / routing.groups;
    const auto in_group = [=](int group) {
      return [=](int expert) { return static_cast<unsigned>(expert - group * size) < size; };
    };
    uint32_t sum = kExcluded;  // Of the group with this lane's number.
    for (int group = 0; group < routing.groups; ++group) {
      const Best first = FindBest(in_group(group));
      const Best second = FindBest([&](int e) { return e != first.expert && in_group(group)(e); });
      if (lane == group) sum = KeyOf(ValueOf(first.key) + ValueOf(second.key));
    }
    for (int group = 0; group < routing.groups; ++group) {
      const uint32_t group_sum = __shfl_sync(~0U, sum, group);
      const unsigned ahead =
          __ballot_sync(~0U, sum > group_sum || (sum == group_sum && lane < group));
      if (__popc(ahead) >= routing.chosen_groups) Exclude(in_group(group));
    }
  }

  static __device__ int ExpertAt(int i) { return i * 32 + threadIdx.x % 32; }

  uint32_t keys_[PerLane];
};

struct Routed {
  int expert = Choice::kNone;
  float weight = 0;
};

// By a warp. Lane j returns the token's choice j.
template <int PerLane>
__device__ Routed RouteToken(const RouteArguments& arguments, int token) {
  const Routing& routing = arguments.routing;
  const int lane = threadIdx.x % 32;
  const float* logits = LogitsOf(arguments, token);
  const bool padding = arguments.IsPadding(token);
  const float gate = routing.shared == SharedExpert::kGated ? __ldcg(logits + routing.experts) : 0;
  Candidates<PerLane> candidates(routing, logits, arguments.bias);

  typename Candidates<PerLane>::Best mine = {kExcluded, routing.experts};
  for (int j = 0; j < routing.chosen; ++j) {
    const auto best = candidates.TakeBest();
    if (lane == j) mine = best;
  }

  const bool routed = lane < routing.chosen;
  float score = 0;
  float divisor = 1;
  if (routing.scoring == Scoring::kSigmoid) {
    if (routed) score = ExactSigmoid(__ldcg(logits + mine.expert));
  } else {
    const float largest = __shfl_sync(~0U, ValueOf(mine.key), 0);
    if (routed) score = expf(ValueOf(mine.key) - largest);
    if (!routing.normalizes) {
      float sum = 0;
      for (int e = lane; e < routing.experts; e += 32) sum += expf(__ldcg(logits + e) - largest);
      divisor = WarpTeam::Sum(sum);
    }
  }
  if (routing.normalizes) divisor = WarpTeam::Sum(score) + routing.epsilon;
  const float shared = routing.shared == SharedExpert::kGated ? ExactSigmoid(gate) : 1;
  if (padding || lane >= routing.all_chosen()) return {};
  return {mine.expert, routed ? score / divisor * routing.scale : shared};
}

// Writes a token's normalised input to `out`. The `threads` that share the work are whole warps.
__device__ __forceinline__ void FinishNorm(const InputNorm& norm, int token, int thread,
                                           int threads, std::byte* out) {
  using F = Format<__nv_bfloat16, kColumnAlignment>;
  constexpr int kStripsInFlight = 2;
  const DeferredNorm& deferred = norm.deferred;
  const float* residual = norm.residual + int64_t{token} * deferred.columns;
  for (int first = 0; first < deferred.columns; first += kStripsInFlight * threads * F::kWidth) {
    const auto column_of = [&](int strip) {
      return first + (strip * threads + thread) * F::kWidth;
    };
    float4 x[kStripsInFlight][2];
    F::Values weights[kStripsInFlight];
#pragma unroll
    for (int strip = 0; strip < kStripsInFlight; ++strip) {
      const int column = min(column_of(strip), deferred.columns - F::kWidth);
      x[strip][0] = __ldcg(reinterpret_cast<const float4*>(residual + column));
      x[strip][1] = __ldcg(reinterpret_cast<const float4*>(residual + column) + 1);
      weights[strip] = F::Fp32::Load(norm.weight + column);
    }
    float squares = 0;
    for (int part = WarpTeam::Member(); part < deferred.parts; part += WarpTeam::kSize) {
      squares += __ldcg(deferred.SquaresOf(token) + part);
    }
    const float scale = rsqrtf(
        __fadd_rn(WarpTeam::Sum(squares) / static_cast<float>(deferred.columns), deferred.epsilon));
#pragma unroll
    for (int strip = 0; strip < kStripsInFlight; ++strip) {
      if (column_of(strip) >= deferred.columns) break;
      const float* values = &x[strip][0].x;
      F::Store(MakeStrip<F::kWidth>([&](int i) { return values[i] * scale * weights[strip][i]; }),
               out + column_of(strip) * sizeof(F::Element));
    }
  }
}

}  // namespace rondo::cuda::experts
