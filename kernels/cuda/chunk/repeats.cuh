// What keeps the delta rule accurate when keys repeat. kernel.cuh has the legend.
//
// Under a repeated key, each update takes back the one before it: u_i = v_i - v_(i-1), if beta is 1
// and nothing decays. A sum over a chunk's updates is then as small as one of them, but the
// rounding errors of its 64 terms do not cancel, and reach 2%. So in a chunk whose keys repeat:
//
// - The outputs come from (P T) W, where W = V - (K exp G) S^T. The cancellation happens
//   within P T, whose factors are each a sum of two bf16 terms.
// - U reaches the state as two terms.
// - With a decay for each channel, the factors of P have two terms too (channel_decay.cuh).
//
// The choice depends only on the chunk's own inputs.
#pragma once

#include "kernels/cuda/chunk/stage.cuh"

namespace rondo::cuda::chunk {

// A token's count of repeats is its beta times the sum of the squared cosines between its key and
// the others. Without the steps above, the relative error is about 0.003 times the count's square
// root.
inline constexpr float kMaxRepeats = 4;

// Whether either of a thread's tokens exceeds kMaxRepeats. `weighted` is from WeighGram, with or
// without the decay. The other keys are assumed to be about as long as the token's.
__device__ __forceinline__ bool HasRepeats(const Accumulator& weighted, const RowValues& beta) {
  RowValues squares = {};
#pragma unroll
  for (int p = 0; p < kPairs; ++p) {
    const float2 x = weighted.pairs[p];
    squares.of_half[p % 2] = fmaf(x.y, x.y, fmaf(x.x, x.x, squares[p]));
  }
  // A row's squares sum to beta^2 times its squared cosines, one of which is the token's own.
  const auto exceeds = [&](int half) {
    return SumOverRow(squares[half]) > beta[half] * (beta[half] + kMaxRepeats);
  };
  const bool first = exceeds(0);
  return exceeds(1) || first;
}

// P T, for T as two terms that the warpgroup has just stored.
__device__ __forceinline__ Operand FoldInverse(const Accumulator& scores,
                                               const Panel (&inverse)[2]) {
  Operand rounded = Round(scores);
  Operand remainder = MakeRemainder([&](int p) { return scores.pairs[p]; });
  ComputeNow(rounded, remainder);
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
