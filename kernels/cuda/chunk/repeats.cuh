// What keeps the delta rule accurate when keys repeat. kernel.cuh has the legend.
//
// Under a repeated key, each update takes back the one before it: u_i = v_i - v_(i-1), if beta is 1
// and nothing decays. A sum over a chunk's updates is then as small as one of them, but the
// rounding errors of its 64 terms do not cancel, and reach 2%. So in a chunk whose keys repeat:
//
// - The outputs come from (P T) W, where W = V - (K exp G) S^T. The cancellation happens
//   within P T, whose factors are each a sum of two bf16 terms.
// - U reaches the state as two terms.
// - With a decay for each channel, so do the factors of P (channel_decay.cuh).
//
// The choice depends only on the chunk's own inputs.
#pragma once

#include "kernels/cuda/chunk/stage.cuh"

namespace rondo::cuda::chunk {

// A token's repeats are the squared cosines between its key and the others, summed, times its beta.
// Without the steps above, the relative error is about 0.003 times their square root.
inline constexpr float kMostRepeats = 4;

// Whether either of a thread's tokens has more. `overlaps` is K K^T, with or without its decay, and
// `norms` are the keys' inverse norms. The other keys are taken to be about as long.
__device__ __forceinline__ bool HasRepeats(const Accumulator& overlaps, const RowValues& norms,
                                           const HeadVectors& vectors) {
  RowValues squares = {};
#pragma unroll
  for (int p = 0; p < kPairs; ++p) {
    const float2 x = overlaps.pairs[p];
    squares.of_half[p % 2] = fmaf(x.y, x.y, fmaf(x.x, x.x, squares[p]));
  }
  const auto repeats = [&](int half) {
    const float scale = norms[half] * norms[half];
    return fmaf(SumOverRow(squares[half]) * scale, scale, -1) * vectors.beta[PairRow(half)];
  };
  return fmaxf(repeats(0), repeats(1)) > kMostRepeats;
}

// P T, for T as two terms that the warpgroup has just stored.
__device__ __forceinline__ Operand FoldInverse(const Accumulator& scores,
                                               const Panel (&inverse)[2]) {
  Operand rounded = Round(scores);
  Operand remainder = MakeRemainder([&](int p) { return scores.pairs[p]; });
  Finish(rounded, remainder);
  FenceAsync();
  SyncWarpgroup();
  Accumulator folded;
  BeginProducts(rounded, remainder);
  Multiply(folded, remainder, inverse[0], Write::kReplace);
  Multiply(folded, rounded, inverse[1]);
  Multiply(folded, rounded, inverse[0]);
  CommitProducts();
  WaitProducts(folded);
  return Round(folded);
}

}  // namespace rondo::cuda::chunk
