// The preparing warpgroup: all of a chunk's work that does not depend on the state.
#pragma once

#include "kernels/cuda/chunk/channel_decay.cuh"
#include "kernels/cuda/chunk/inverse.cuh"
#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/gates.h"

namespace rondo::cuda::chunk {

// Makes q, k and v bf16, whose range the state and the scores need, and clears the rows past the
// segment's end, which hold whatever came next in the batch.
template <typename T>
__device__ __forceinline__ void CleanInputs(DType dtype, int tokens, Stage<T>& stage) {
  if (dtype == DType::kBf16 && tokens == kTile) return;
  const auto clean = [&]<int N>(Panel(&panels)[N]) {
#pragma unroll 4
    for (int i = Thread(); i < N * kTile * 8; i += kWarpgroup) {
      uint4& piece = reinterpret_cast<uint4*>(panels)[i];
      if (i / 8 % kTile >= tokens) {
        piece = {};
      } else if (dtype == DType::kFp16) {
        const uint4 x = piece;
        piece = {Pack(UnpackFp16(x.x)), Pack(UnpackFp16(x.y)), Pack(UnpackFp16(x.z)),
                 Pack(UnpackFp16(x.w))};
      }
    }
  };
  clean(stage.queries);
  clean(stage.keys);
  clean(stage.values);
  FenceAsync();
  SyncWarpgroup();
}

// A number for each of a thread's two rows.
struct RowScales {
  float of_half[2];

  __device__ float operator[](int pair) const { return of_half[pair % 2]; }
};

// The sums of squares are the diagonal of X X^T.
__device__ __forceinline__ RowScales InverseNorms(Panel (&panels)[2]) {
  float2 gram[4] = {};
#pragma unroll
  for (int slab = 0; slab < kKeyDim / kBlock; ++slab) {
    const Fragment x = LoadBlock(panels[slab / kBlocks], Warp(), slab % kBlocks);
    MultiplyBlocks(gram, x, x);
  }
  const int row = Lane() / 4;
  const auto of = [&](float2 pair) {
    return InverseNorm(__shfl_sync(~0U, row % 2 == 0 ? pair.x : pair.y, row * 4 + row / 2));
  };
  return {of(gram[0]), of(gram[3])};
}

__device__ __forceinline__ void ScaleEntries(float* vector, const RowScales& scales) {
  if (Lane() % 4 != 0) return;
  vector[PairRow(0)] *= scales[0];
  vector[PairRow(1)] *= scales[1];
}

// exp(G_i - G_j) on and below the diagonal, and 0 above it.
__device__ __forceinline__ float2 DecayMask(const HeadVectors& vectors, int p) {
  const float row = vectors.log_decay[PairRow(p)];
  const float2 columns = AtColumns(vectors.log_decay, p);
  return {PairColumn(p) <= PairRow(p) ? Exp2(row - columns.x) : 0,
          PairColumn(p) < PairRow(p) ? Exp2(row - columns.y) : 0};
}

// T, from the decayed K K^T. With keys left as they arrived and n their inverse norms,
// T = (I + diag(beta n^2) K K^T)^-1 diag(beta n), and U gains the factor n that K lacks.
template <typename T>
__device__ __forceinline__ void PrepareInverse(Accumulator& overlaps, const RowScales& norms,
                                               Stage<T>& stage) {
  HeadVectors& vectors = stage.heads[0];
  const RowScales weights = {vectors.beta[PairRow(0)] * norms[0] * norms[0],
                             vectors.beta[PairRow(1)] * norms[1] * norms[1]};
#pragma unroll
  for (int p = 0; p < kPairs; ++p) overlaps.pairs[p] = overlaps.pairs[p] * weights[p];
  __syncwarp();
  ScaleEntries(vectors.beta, norms);
  ScaleEntries(vectors.key_scale, norms);

  InvertUnitLower(overlaps, stage.inverse.scratch);
  ScaleColumns(overlaps, vectors.beta);
  Operand high = Round(overlaps);
  SyncWarpgroup();  // The terms replace the scratch.
  Store(high, stage.inverse.terms[0]);
  Store(MakeOperand([&](int p) { return overlaps.pairs[p] - Unpack(high[p]); }), stage.inverse.terms[1]);
}

template <typename T>
__device__ __forceinline__ void PrepareChunk(const OperatorView& op, const Task& task, int tokens,
                                             Stage<T>& stage, typename Shared<T>::Scratch& scratch) {
  CleanInputs(op.spec.dtype, tokens, stage);
  RowScales query_scales = {1, 1};
  RowScales key_norms = {1, 1};
  if constexpr (T::kDelta) {
    query_scales = InverseNorms(stage.queries);
    key_norms = InverseNorms(stage.keys);
    ScaleEntries(stage.heads[0].query_scale, query_scales);
  }
  query_scales = {query_scales[0] * op.spec.q_scale, query_scales[1] * op.spec.q_scale};

  Accumulator scores;
  Accumulator overlaps;
  if constexpr (T::kChannelDecay) {
    ApplyChannelDecay(op, task.head, tokens, stage, scratch, scores, overlaps);
    Store(MakeOperand([&](int p) { return scores.pairs[p] * query_scales[p]; }), stage.scores[0]);
  } else {
    BeginProducts();
    MultiplyTransposed(scores, stage.queries, stage.keys);
    if (T::kDelta) MultiplyTransposed(overlaps, stage.keys, stage.keys);
    CommitProducts();
    WaitProducts(scores);
    if (T::kDelta) WaitProducts(overlaps);
#pragma unroll
    for (int head = 0; head < T::kHeads; ++head) {
      const HeadVectors& vectors = stage.heads[head];
      Store(MakeOperand([&](int p) {
              const float2 mask = DecayMask(vectors, p);
              if (T::kDelta) overlaps.pairs[p] = overlaps.pairs[p] * mask;
              const float2 score = scores.pairs[p] * query_scales[p] * mask;
              return T::kDelta ? score : score * AtColumns(vectors.beta, p);
            }),
            stage.scores[head]);
    }
  }
  if constexpr (T::kDelta) PrepareInverse(overlaps, key_norms, stage);
}

template <typename T>
__device__ __forceinline__ void Prepare(const OperatorView& op, const Task& task, Shared<T>& shared) {
  for (int chunk = 0; chunk < task.chunks(); ++chunk) {
    Stage<T>& stage = shared.StageOf(chunk);
    stage.loaded.wait(shared.ParityOf(chunk));
    PrepareChunk(op, task, task.TokensIn(chunk), stage, shared.scratch);
    FenceAsync();
    stage.prepared.arrive();
    // Frees the scratch, as the inversion's barriers have already done.
    if (T::kChannelDecay && !T::kDelta) SyncWarpgroup();
  }
}

}  // namespace rondo::cuda::chunk
