#pragma once

namespace rondo::cuda::experts {

inline constexpr unsigned kAllLanes = ~0U;

__device__ __forceinline__ float SumOfLanes(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

}  // namespace rondo::cuda::experts
