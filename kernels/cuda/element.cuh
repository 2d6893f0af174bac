// Inputs and outputs whose dtype is known only at run time. Kernels touch few of them for each
// element of state, so a uniform branch costs less than three copies of every kernel.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace rondo::cuda {

// Tells the compiler that a dtype is not fp32, so that it drops the fp32 branches below.
constexpr DType Assume16Bit(DType dtype) {
  return dtype == DType::kFp16 ? DType::kFp16 : DType::kBf16;
}

// Separate from ToFloat, so that several loads can be in flight before the first is needed.
__device__ __forceinline__ uint32_t LoadBits(DType dtype, const std::byte* data, int index) {
  if (dtype == DType::kFp32) return __ldg(reinterpret_cast<const uint32_t*>(data) + index);
  return __ldg(reinterpret_cast<const uint16_t*>(data) + index);
}

__device__ __forceinline__ float ToFloat(DType dtype, uint32_t bits) {
  if (dtype == DType::kFp16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(dtype == DType::kBf16 ? bits << 16 : bits);
}

__device__ __forceinline__ void StoreFloat(DType dtype, float value, std::byte* data, int index) {
  if (dtype == DType::kFp32) {
    reinterpret_cast<float*>(data)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(data)[index] = dtype == DType::kBf16
                                                   ? __bfloat16_as_ushort(__float2bfloat16(value))
                                                   : __half_as_ushort(__float2half(value));
  }
}

}  // namespace rondo::cuda
