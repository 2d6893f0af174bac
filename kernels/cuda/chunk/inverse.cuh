// Inverts I - N for a strictly lower-triangular 64 x 64 N, in one warpgroup.
//
// The matrix is cut into 8 x 8 squares. Each warp inverts its two squares on the diagonal by
// substitution in fp32, which gives D. It then finds 16 columns of the inverse X by block
// substitution in tf32: X_i = D_i (sum over m < i of N_im X_m). It holds them transposed, because N
// and D are then operands of mma in the layout in which they were stored.
//
// A power series would be shorter, but its terms explode when keys repeat. N is rounded to tf32
// first, so that both steps invert the same matrix: with repeated keys, the differences between two
// would add up to 1%.
#pragma once

#include "kernels/cuda/chunk/stage.cuh"

namespace rondo::cuda::chunk {

namespace internal {

inline constexpr int kSquares = kTile / 8;  // Along each side.

// The lane's pair of a square.
__device__ __forceinline__ float2& PairOf(InverseScratch& scratch, int row, int column, int lane) {
  return reinterpret_cast<float2*>(scratch[row][column])[lane];
}

// Replaces the warp's two squares on the diagonal with D. A lane solves for one column.
__device__ __forceinline__ void InvertDiagonalSquares(InverseScratch& scratch, int warp,
                                                      unsigned lane) {
  const int index = 2 * warp + lane / 8 % 2;
  float (&square)[8][8] = scratch[index][index];
  const int column = lane % 8;
  float x[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x[i] = i == column ? 1 : 0;
#pragma unroll
    for (int j = 0; j < i; j += 4) {
      const float4 quad = *reinterpret_cast<const float4*>(&square[i][j]);
      const float n[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int e = 0; e < 4 && j + e < i; ++e) x[i] += n[e] * x[j + e];
    }
  }
  __syncwarp();
  // Two lanes have each column, and store half of it.
  const bool is_second = lane >= 16;
#pragma unroll
  for (int i = 0; i < 8; i += 2) square[i + is_second][column] = is_second ? x[i + 1] : x[i];
}

// sum += a * b^T, where sum and a are 16 x 8, and b is a square. The instruction wants a thread's
// two columns four apart, not side by side, but the order of the sum is free.
__device__ __forceinline__ void MultiplySquare(float2* sum, const float2* a, uint2 b) {
  cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(
      sum[0].x, sum[0].y, sum[1].x, sum[1].y, RoundToTf32(a[0].x), RoundToTf32(a[1].x),
      RoundToTf32(a[0].y), RoundToTf32(a[1].y), b.x, b.y, sum[0].x, sum[0].y, sum[1].x, sum[1].y);
}

// Finds warp `warp`'s rows of X^T. Until a square of `tile` is solved, it holds its partial sum of
// N_im X_m.
template <bool FewRegisters>
__device__ __forceinline__ void Substitute(int warp, Accumulator& tile, InverseScratch& scratch) {
  const unsigned lane = NoHoist(Lane());
  tile = {};
#pragma unroll
  for (int i = 0; i < kSquares; ++i) {
    if (i / 2 < warp) continue;
    float2* solved = &tile.pairs[2 * i];
    if (i > 2 * warp) {
      const float2 sum[] = {solved[0], solved[1]};
      solved[0] = solved[1] = {};
      const float2 d = PairOf(scratch, i, i, lane);
      MultiplySquare(solved, sum, {RoundToTf32(d.x), RoundToTf32(d.y)});
    }
    if (i / 2 == warp) {
      const float* d = &scratch[i][i][lane % 4 * 2][lane / 4];
      solved[i % 2] = {d[0], d[8]};
    }
    if (FewRegisters) __syncwarp();  // Loading further ahead would spill.
#pragma unroll
    for (int m = i + 1; m < kSquares; ++m) {
      MultiplySquare(&tile.pairs[2 * m], solved,
                     reinterpret_cast<const uint2&>(PairOf(scratch, m, i, lane)));
    }
  }
}

}  // namespace internal

// Replaces N, whose entries on and above the diagonal are ignored, with the transposed inverse.
// Synchronises the warpgroup once.
template <typename T>
__device__ __forceinline__ void InvertUnitLower(Accumulator& tile, InverseScratch& scratch) {
  const int lane = NoHoist(Lane());
  const int warp = NoHoist(Warp());
#pragma unroll
  for (int p = 0; p < kPairs; ++p) {
    const float2 rounded = {NearestTf32(tile.pairs[p].x), NearestTf32(tile.pairs[p].y)};
    if (p / 4 <= warp) internal::PairOf(scratch, 2 * warp + p % 2, p / 2, lane) = rounded;
  }
  __syncwarp();
  internal::InvertDiagonalSquares(scratch, warp, lane);
  SyncWarpgroup();

  // The preparation of `kda` and `rwkv7` is so long that more code would miss the instruction
  // cache.
  if (T::kChannelDecay) {
    internal::Substitute<T::kFewRegisters>(warp, tile, scratch);
  } else {
    SpecializeByWarp(
        [&](auto w) { internal::Substitute<T::kFewRegisters>(w.value, tile, scratch); });
  }
}

// Stores the inverse, which `transposed` holds, as a sum of two bf16 matrices.
__device__ __forceinline__ void StoreInverse(const Accumulator& transposed, Panel (&terms)[2]) {
  const int lane = NoHoist(Lane());
  StoreTransposed(Round(transposed), terms[0], lane);
  StoreTransposed(MakeRemainder([&](int p) { return transposed.pairs[p]; }), terms[1], lane);
}

}  // namespace rondo::cuda::chunk
