// Inverts I + L for a strictly lower-triangular 64 x 64 L, in one warpgroup.
//
// Each warp inverts its two 8 x 8 squares on the diagonal by substitution in fp32, and then finds
// the rest of its rows by block substitution in tf32. A power series would be shorter, but its
// terms explode when keys repeat. L is rounded to tf32 first, so that both steps invert the same
// matrix: with repeated keys, the differences between two would add up to 1%.
#pragma once

#include "kernels/cuda/chunk/stage.cuh"

namespace rondo::cuda::chunk {

// How many registers the caller can spare. It changes no bit.
enum class Spare { kFew, kSome, kAmple };

namespace internal {

// Sixteen rows of 8 columns gain a * (the 8 x 8 square of `matrix` that starts at `row`, `column`).
// The instruction wants a thread's two columns of `a` four apart, not side by side; taking the rows
// of `matrix` in the same order makes that right. A square that is still L's needs no rounding.
template <bool OfInverse>
__device__ __forceinline__ void MultiplySquare(float2* sum, const float2* a,
                                               const InverseScratch& matrix, int row, int column) {
  const auto b = [&](int i) {
    const float entry = matrix[row + PairColumn(0) + i][column + Lane() / 4];
    return OfInverse ? RoundToTf32(entry) : __float_as_uint(entry);
  };
  cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(
      sum[0].x, sum[0].y, sum[1].x, sum[1].y, RoundToTf32(a[0].x), RoundToTf32(a[1].x),
      RoundToTf32(a[0].y), RoundToTf32(a[1].y), b(0), b(1), sum[0].x, sum[0].y, sum[1].x, sum[1].y);
}

// sum += a * (one block of `matrix`), for blocks of four pairs.
template <bool OfInverse>
__device__ __forceinline__ void MultiplyTf32(float2* sum, const float2* a,
                                             const InverseScratch& matrix, int row, int column) {
#pragma unroll
  for (int inner = 0; inner < 4; inner += 2) {
#pragma unroll
    for (int outer = 0; outer < 4; outer += 2) {
      MultiplySquare<OfInverse>(sum + outer, a + inner, matrix, row * kBlock + inner * 4,
                                column * kBlock + outer * 4);
    }
  }
}

// The warp's two 8 x 8 squares on the diagonal, in place. A lane solves for one column.
__device__ __forceinline__ void InvertDiagonalSquares(InverseScratch& matrix) {
  const unsigned lane = Fresh(Lane());
  const int first = Warp() * kBlock + (lane & 8);
  const int column = lane % 8;
  float x[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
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
  if (lane >= kBlock) return;
#pragma unroll
  for (int i = 0; i < 8; ++i) matrix[first + i][first + column] = x[i];
}

// The warp's 16 x 16 block on the diagonal, in place. With A and C the inverted squares and B the
// one below A, that one becomes -C B A.
__device__ __forceinline__ void InvertDiagonalBlock(InverseScratch& matrix) {
  InvertDiagonalSquares(matrix);
  __syncwarp();
  const int first = Warp() * kBlock;
  const auto place = [&](int p) -> float2& {
    return reinterpret_cast<float2&>(matrix[PairRow(p)][first + PairColumn(p)]);
  };
  const float2 c[2] = {{}, place(3) * -1};
  float2 cb[2] = {};
  float2 cba[2] = {};
  MultiplySquare<false>(cb, c, matrix, first + 8, first);
  MultiplySquare<true>(cba, cb, matrix, first, first);
  __syncwarp();
  place(1) = cba[1];
  place(2) = {};
}

// The warp's row of blocks X. With D the inverted diagonal blocks,
// X_j = -(sum over m > j of X_m L_mj) D_j.
template <Spare Room>
__device__ __forceinline__ void SolveRow(int row, Accumulator& tile,
                                         const InverseScratch& scratch) {
  tile = {};
#pragma unroll
  for (int j = kBlocks - 1; j >= 0; --j) {
    if (j > row) continue;
    float2* block = &tile.pairs[4 * j];
    float2 sum[4];
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      sum[p] = block[p] * -1;
      block[p] = j == row ? AtColumns(scratch[PairRow(p)], 4 * j + p) : float2{};
    }
    if (j < row) MultiplyTf32<true>(block, sum, scratch, j, j);
    if (Room == Spare::kFew) __syncwarp();  // Loading further ahead would spill.
#pragma unroll
    for (int m = j - 1; m >= 0; --m) MultiplyTf32<false>(&tile.pairs[4 * m], block, scratch, j, m);
  }
}

}  // namespace internal

// Replaces L, whose entries on and above the diagonal are ignored, with the inverse.
// Synchronises the warpgroup once.
template <Spare Room>
__device__ __forceinline__ void InvertUnitLower(Accumulator& tile, InverseScratch& scratch) {
  const auto place = [&](int p) -> float2& {
    return reinterpret_cast<float2&>(scratch[PairRow(p)][PairColumn(p)]);
  };
#pragma unroll
  for (int p = 0; p < kPairs; ++p)
    place(p) = {NearestTf32(tile.pairs[p].x), NearestTf32(tile.pairs[p].y)};
  __syncwarp();
  internal::InvertDiagonalBlock(scratch);
  SyncWarpgroup();

  // A copy for each warp has no branches, so its loads all start early.
  if (Room != Spare::kAmple) return internal::SolveRow<Room>(Warp(), tile, scratch);
  if (Warp() == 3) return internal::SolveRow<Room>(3, tile, scratch);
  if (Warp() == 2) return internal::SolveRow<Room>(2, tile, scratch);
  if (Warp() == 1) return internal::SolveRow<Room>(1, tile, scratch);
  internal::SolveRow<Room>(0, tile, scratch);
}

}  // namespace rondo::cuda::chunk
