#pragma once

#include <cstdint>

#include "kernels/cuda/mma/fragments.cuh"

namespace rondo::cuda {

// A 2 x 2 transpose between lanes that are `distance` apart: the lower lane gets both `low`s, and
// the upper both `high`s. So lanes that hold pairs of columns come to hold longer runs of them.
__device__ __forceinline__ void Trade(uint32_t& low, uint32_t& high, int distance) {
  const bool upper = (Lane() & distance) != 0;
  const uint32_t received = __shfl_xor_sync(~0U, upper ? low : high, distance);
  low = upper ? received : low;
  high = upper ? high : received;
}

}  // namespace rondo::cuda
