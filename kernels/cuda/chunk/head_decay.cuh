// Prepares a chunk of `ssd`, `simple_gla` or `gdn`. They have one decay for each head, so Q K^T and
// K K^T are plain products, and a mask decays them afterwards. kernel.cuh has the legend.
//
// The products queue for the tensor cores behind the scan's. So what does not need them, such as
// the mask, is computed while they run.
#pragma once

#include "kernels/cuda/chunk/delta.cuh"
#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/quick_gates.cuh"

namespace rondo::cuda::chunk {
namespace internal {

// G at a thread's rows and columns.
struct LogDecays {
  RowValues rows;
  ColumnValues columns;
};

__device__ __forceinline__ LogDecays LoadLogDecays(const HeadVectors& vectors) {
  return {LoadRows(vectors.log_decay), LoadColumns(vectors.log_decay)};
}

// exp(G_i - G_j) on and below the diagonal, and 0 above it.
__device__ __forceinline__ Accumulator DecayMask(const LogDecays& logs, int below_diagonal) {
  // The exponent is capped at (i - j) * kHuge, which only has an effect above the diagonal. A
  // condition would compile to predicated exponentials, which run one after another.
  constexpr float kHuge = 0x1p20F;
  const float first_cap = static_cast<float>(below_diagonal) * kHuge;
  Accumulator mask;
#pragma unroll
  for (int p = 0; p < kPairs; ++p) {
    const int below_first = (p % 2 - p / 2) * 8;
    const float offset = static_cast<float>(below_first) * kHuge;
    mask.pairs[p] = {Exp2(fminf(logs.rows[p] - logs.columns[p].x, first_cap + offset)),
                     Exp2(fminf(logs.rows[p] - logs.columns[p].y, first_cap + (offset - kHuge)))};
  }
  return mask;
}

}  // namespace internal

// `ssd` and `simple_gla`: finds P for each of the block's heads, which share Q K^T.
template <typename T>
__device__ __forceinline__ void PrepareAdditive(Stage<T>& stage) {
  Accumulator scores;
#pragma unroll
  for (int head = 0; head < T::kHeads; ++head) {
    const internal::LogDecays logs = internal::LoadLogDecays(stage.heads[head]);
    const ColumnValues beta = LoadColumns(stage.heads[head].beta);
    const int below_diagonal = BelowDiagonal();
    if (head == 0) {
      FenceSchedule();
      BeginProducts();
      MultiplyTransposed(scores, stage.queries, stage.keys);
      CommitProducts();
    }
    Accumulator weights = internal::DecayMask(logs, below_diagonal);
    ScaleColumns(weights, beta);
    if (head == 0) {
      ComputeNow(weights);
      FenceSchedule();
      WaitProducts(scores);
    }
    Store(MakeOperand([&](int p) { return scores.pairs[p] * weights.pairs[p]; }),
          stage.scores[head]);
  }
}

// `gdn`: finds P and T. Calls `start_next_preparer` once the products are done.
template <typename T, typename StartNextPreparer>
__device__ __forceinline__ void PrepareGdn(Stage<T>& stage, StartNextPreparer start_next_preparer) {
  HeadVectors& vectors = stage.heads[0];
  internal::LogDecays logs;
  if (!T::kFewRegisters) logs = internal::LoadLogDecays(vectors);
  const int below_diagonal = BelowDiagonal();
  FenceSchedule();

  Accumulator gram;
  Accumulator scores;
  BeginProducts();
  MultiplyTransposed(gram, stage.keys, stage.keys);
  if constexpr (T::kOutputs) MultiplyTransposed(scores, stage.queries, stage.keys);
  CommitProducts();
  FenceSchedule();
  if (T::kFewRegisters) {  // There is no room for the whole mask.
    WaitProducts(gram);
    logs = internal::LoadLogDecays(vectors);
  }
  Accumulator mask = internal::DecayMask(logs, below_diagonal);
  if (!T::kFewRegisters) {
    ComputeNow(mask);
    FenceSchedule();
    WaitProducts(gram);
  }
  start_next_preparer();

  const RowValues key_squares = DiagonalOf(gram);
  MultiplyEntries(gram, mask);
  if constexpr (T::kOutputs) {
    ComputeNow(scores);
    MultiplyEntries(scores, mask);
    ComputeNow(scores);
  }
  if (T::kFewRegisters) {
    ComputeNow(gram);
    FenceSchedule();
  }
  const RowValues key_norms = InverseNorms(key_squares);
  const RowValues beta = LoadRows(vectors.beta);
  StoreRows(LoadRows(vectors.key_scale) * key_norms, vectors.key_scale);
  WeighGram(gram, beta, key_norms);
  const bool repeats = HasRepeats(gram, beta);
  InvertUnitLower<T>(gram, stage.inverse.scratch);
  ScaleRows(gram, beta * key_norms);
  StoreMatrices(gram, scores, repeats, stage);
}

}  // namespace rondo::cuda::chunk
