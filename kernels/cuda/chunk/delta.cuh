// The steps of preparation that `gdn` and `kda` share: from the decayed products to T and P.
// kernel.cuh has the legend.
//
// Queries and keys are never normalised in place. `kda` puts the queries' inverse norms into P and
// query_scale, and `gdn` leaves them for the scan to apply to O. With n for those of the keys,
// key_scale gains the factor n, and
//
//   T = (I + diag(beta n^2) K ~ K^T)^-1 diag(beta n)
//
// which gives U the factor n that K lacks.
#pragma once

#include "kernels/cuda/chunk/inverse.cuh"
#include "kernels/cuda/chunk/repeats.cuh"
#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/gates.h"

namespace rondo::cuda::chunk {

// InverseNorm without its handling of subnormal numbers, which the epsilon rules out.
__device__ __forceinline__ RowValues InverseNorms(RowValues squares) {
#pragma unroll
  for (float& sum : squares.of_half) {
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(sum) : "f"(sum + kNormEpsilon));
  }
  return squares;
}

// For `gdn`: one warp finds the inverse norms of a block of 16 queries, times q_scale.
template <typename T>
__device__ __forceinline__ void FindQueryNorms(float q_scale, int block, Stage<T>& stage) {
  const int lane = NoHoist(Lane());
  RowValues squares = {};
#pragma unroll 1
  for (Panel& panel : stage.queries) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) AddSquares(squares, LoadBlock(panel, block, b, lane));
  }
  const RowValues norms = InverseNorms(SumOverRows(squares)) * q_scale;
  const int half = lane % 4;
  if (half < 2)
    stage.query_norms[block * kBlock + half * 8 + lane / 4] = half == 0 ? norms[0] : norms[1];
}

// Turns K K^T into -diag(beta n^2) K K^T, which is the N of inverse.cuh.
__device__ __forceinline__ void WeighGram(Accumulator& gram, const RowValues& beta,
                                          const RowValues& norms) {
  ScaleRows(gram, beta * norms * norms * -1);
}

// Stores T, which `inverse` holds transposed, and P, or P T if any thread found `repeats`.
// Synchronises the warpgroup first, since T replaces the inversion's scratch.
template <typename T>
__device__ __forceinline__ void StoreMatrices(const Accumulator& inverse, const Accumulator& scores,
                                              bool repeats, Stage<T>& stage) {
  repeats = SyncWarpgroupOr(repeats);
  // `keys_repeat` is stored here or below, wherever the kernel has a register to spare.
  if (!T::kOutputs && Thread() == 0) stage.keys_repeat = repeats;
  StoreInverse(inverse, stage.inverse.terms);
  if constexpr (T::kOutputs) {
    Store(repeats ? FoldInverse(scores, stage.inverse.terms) : Round(scores), stage.scores[0]);
    if (Thread() == 0) stage.keys_repeat = repeats;
  }
}

}  // namespace rondo::cuda::chunk
