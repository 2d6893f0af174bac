#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/element.cuh"

namespace rondo::cuda {

// A whole warp as a team: see kernels/team.h.
struct WarpTeam {
  static constexpr int kSize = 32;

  static __device__ int Member() { return threadIdx.x % kSize; }

  static __device__ float Sum(float value) {
#pragma unroll
    for (int lanes = 1; lanes < kSize; lanes *= 2) value += __shfl_xor_sync(~0U, value, lanes);
    return value;
  }

  // This avoids the read-only cache (__ldg), since some callers write what they have read.
  static __device__ float Load(DType dtype, const std::byte* data, int index) {
    if (dtype == DType::kFp32) return reinterpret_cast<const float*>(data)[index];
    return ToFloat(dtype, reinterpret_cast<const uint16_t*>(data)[index]);
  }

  static __device__ void Store(DType dtype, float value, std::byte* data, int index) {
    StoreFloat(dtype, value, data, index);
  }
};

}  // namespace rondo::cuda
