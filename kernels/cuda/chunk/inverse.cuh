// Inverts I + L for a strictly lower-triangular 64 x 64 L, in one warpgroup.
//
// Each warp inverts its 16 x 16 diagonal block by substitution in fp32, and then finds the rest of
// its rows by block substitution in tf32. A power series would be shorter, but its terms explode
// when keys repeat.
#pragma once

#include "kernels/cuda/chunk/stage.cuh"

namespace rondo::cuda::chunk {
namespace internal {

// The tensor core would truncate instead.
__device__ __forceinline__ uint32_t RoundToTf32(float x) { return __float_as_uint(x) + 0x1000; }

// sum += a * (one block of `matrix`), for blocks of four pairs. The instruction wants a thread's two
// columns of `a` four apart, not side by side; taking the rows of `matrix` in the same order makes
// that right.
__device__ __forceinline__ void MultiplyTf32(float2* sum, const float2* a,
                                             const InverseScratch& matrix, int row, int column) {
#pragma unroll
  for (int inner = 0; inner < 4; inner += 2) {
#pragma unroll
    for (int outer = 0; outer < 4; outer += 2) {
      const float* b = &matrix[row * kBlock + PairColumn(inner)][column * kBlock + outer * 4 + Lane() / 4];
      float2& top = sum[outer];
      float2& bottom = sum[outer + 1];
      cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(
          top.x, top.y, bottom.x, bottom.y, RoundToTf32(a[inner].x), RoundToTf32(a[inner + 1].x),
          RoundToTf32(a[inner].y), RoundToTf32(a[inner + 1].y), RoundToTf32(b[0]),
          RoundToTf32(b[std::extent_v<InverseScratch, 1>]), top.x, top.y, bottom.x, bottom.y);
    }
  }
}

// In place. A lane solves for one column.
__device__ __forceinline__ void InvertDiagonalBlock(InverseScratch& matrix) {
  const int first = Warp() * kBlock;
  const int column = Lane() % kBlock;
  float x[kBlock];
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    x[i] = i == column ? 1 : 0;
#pragma unroll
    for (int j = 0; j < i; j += 4) {
      const float4 quad = *reinterpret_cast<const float4*>(&matrix[first + i][first + j]);
      const float l[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int e = 0; e < 4 && j + e < i; ++e) x[i] -= l[e] * x[j + e];
    }
  }
  __syncwarp();
  if (Lane() >= kBlock) return;
#pragma unroll
  for (int i = 0; i < kBlock; ++i) matrix[first + i][first + column] = x[i];
}

}  // namespace internal

// Replaces L, whose entries on and above the diagonal are ignored, with the inverse.
// Synchronises the warpgroup once.
__device__ __forceinline__ void InvertUnitLower(Accumulator& tile, InverseScratch& scratch) {
  const auto place = [&](int p) -> float2& {
    return reinterpret_cast<float2&>(scratch[PairRow(p)][PairColumn(p)]);
  };
#pragma unroll
  for (int p = 0; p < kPairs; ++p) place(p) = tile.pairs[p];
  __syncwarp();
  internal::InvertDiagonalBlock(scratch);
  SyncWarpgroup();

  // With D the inverted diagonal blocks, a row of blocks X has X_j = -(sum over m > j of X_m L_mj) D_j.
  tile = {};
#pragma unroll
  for (int j = kBlocks - 1; j >= 0; --j) {
    if (j > Warp()) continue;
    float2* block = &tile.pairs[4 * j];
    float2 sum[4];
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      sum[p] = block[p] * -1;
      block[p] = j == Warp() ? place(4 * j + p) : float2{};
    }
    if (j < Warp()) internal::MultiplyTf32(block, sum, scratch, j, j);
#pragma unroll
    for (int m = j - 1; m >= 0; --m) internal::MultiplyTf32(&tile.pairs[4 * m], block, scratch, j, m);
  }
}

}  // namespace rondo::cuda::chunk
