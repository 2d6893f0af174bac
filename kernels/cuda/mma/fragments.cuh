// The tiles of tensor-core products, as a lane holds them in registers.
//
// mma and wgmma spread a warp's 16 rows over its lanes in the same way. Each lane has two rows, 8
// apart, and in each of them two neighbouring columns of every 8.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/mma/sizes.h"

namespace rondo::cuda {

__device__ __forceinline__ int Lane() { return threadIdx.x % 32; }

// The row of a lane's upper (0) or lower (1) values.
__device__ __forceinline__ int LaneRow(int half) { return half * 8 + Lane() / 4; }

// Which of the lane's two rows its value i lies in, and in which column.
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

}  // namespace rondo::cuda
