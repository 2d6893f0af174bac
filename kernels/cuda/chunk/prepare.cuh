// The preparing warpgroup: all of a chunk's work that does not depend on the state.
#pragma once

#include "kernels/cuda/chunk/channel_decay.cuh"
#include "kernels/cuda/chunk/erase.cuh"
#include "kernels/cuda/chunk/inverse.cuh"
#include "kernels/cuda/chunk/repeats.cuh"
#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/chunk/trapezoid.cuh"
#include "kernels/cuda/chunk/turn.cuh"
#include "kernels/gates.h"

namespace rondo::cuda::chunk {

// Makes q, k and v bf16, whose range the state and the scores need, and clears the rows past the
// segment's end, which hold whatever came next in the batch.
template <typename T>
__device__ __forceinline__ void CleanInputs(DType dtype, int tokens, Stage<T>& stage) {
  if (dtype == DType::kBf16 && tokens >= kTile) return;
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
  if constexpr (T::kReadsKeys && T::kOutputs) clean(stage.queries);
  if (T::kReadsKeys) clean(stage.keys);
  if (T::kScans) clean(stage.values);
  FenceAsync();
  SyncWarpgroup();
}

__device__ __forceinline__ RowValues InverseNorms(RowValues squares) {
#pragma unroll
  for (float& sum : squares.of_half) sum = InverseNorm(SumOverRow(sum));
  return squares;
}

__device__ __forceinline__ void ScaleEntries(float* vector, const RowValues& scales) {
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

// Turns the decayed K K^T into T. With keys left as they arrived and n their inverse norms,
// T = (I + diag(beta n^2) K K^T)^-1 diag(beta n), and U gains the factor n that K lacks.
template <typename T>
__device__ __forceinline__ void FindInverse(Accumulator& overlaps, const RowValues& norms,
                                            Stage<T>& stage) {
  HeadVectors& vectors = stage.heads[0];
  const RowValues weights = {vectors.beta[PairRow(0)] * norms[0] * norms[0],
                             vectors.beta[PairRow(1)] * norms[1] * norms[1]};
#pragma unroll
  for (int p = 0; p < kPairs; ++p) overlaps.pairs[p] = overlaps.pairs[p] * weights[p];
  __syncwarp();
  ScaleEntries(vectors.beta, norms);
  ScaleEntries(vectors.key_scale, norms);

  constexpr bool kAmple = T::kBands == 2 && !T::kChannelDecay;
  constexpr Spare kSpare = T::kCramped ? Spare::kFew : kAmple ? Spare::kAmple : Spare::kSome;
  InvertUnitLower<kSpare>(overlaps, stage.inverse.scratch);
  ScaleColumns(overlaps, vectors.beta);
}

__device__ __forceinline__ RowValues DiagonalOf(const Accumulator& tile) {
  RowValues diagonal = {};
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    if (block == Warp()) diagonal = OnDiagonal(tile.pairs[4 * block], tile.pairs[4 * block + 3]);
  }
  return diagonal;
}

// For `kda`, which must know before it decays the keys. Synchronises the warpgroup.
template <typename T>
__device__ __forceinline__ bool RawKeysRepeat(Stage<T>& stage) {
  Accumulator overlaps;
  BeginProducts();
  MultiplyTransposed(overlaps, stage.keys, stage.keys);
  CommitProducts();
  WaitProducts(overlaps);
  return SyncWarpgroupOr(HasRepeats(overlaps, InverseNorms(DiagonalOf(overlaps)), stage.heads[0]));
}

// With one decay a head, the products need no decay until afterwards.
template <typename T>
__device__ __forceinline__ void MultiplyInputs(Stage<T>& stage, Products& products) {
  if constexpr (T::kDelta && T::kOutputs) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      AddSquares(products.query_squares,
                 LoadBlock(stage.queries[slab / kBlocks], Warp(), slab % kBlocks));
    __syncwarp();  // First, while the scan of the last chunk has the tensor cores.
  }
  BeginProducts();
  if constexpr (T::kOutputs) MultiplyTransposed(products.scores, stage.queries, stage.keys);
  if (T::kDelta) MultiplyTransposed(products.overlaps, stage.keys, stage.keys);
  CommitProducts();
  if constexpr (T::kDelta) {
    WaitProducts(products.overlaps);
    products.key_squares = DiagonalOf(products.overlaps);
  }
  if (T::kOutputs) WaitProducts(products.scores);
}

// Without the delta rule: P, for each head of the block.
template <typename T>
__device__ __forceinline__ void StoreScores(float q_scale, const Accumulator& scores,
                                            Stage<T>& stage) {
#pragma unroll
  for (int head = 0; head < T::kHeads; ++head) {
    const HeadVectors& vectors = stage.heads[head];
    Store(MakeOperand([&](int p) {
            const float2 score = scores.pairs[p] * q_scale;
            if (T::kChannelDecay) return score;
            return score * DecayMask(vectors, p) * AtColumns(vectors.beta, p);
          }),
          stage.scores[head]);
  }
}

// With the delta rule: turns the scores into P, and decays K K^T, which takes the same mask.
template <typename T>
__device__ __forceinline__ void WeighProducts(float q_scale, Products& products, Stage<T>& stage) {
  RowValues norms = {};
  if constexpr (T::kOutputs) {
    norms = InverseNorms(products.query_squares);
    ScaleEntries(stage.heads[0].query_scale, norms);
  }
#pragma unroll
  for (int p = 0; p < kPairs; ++p) {
    const float2 mask = T::kChannelDecay ? float2{1, 1} : DecayMask(stage.heads[0], p);
    products.overlaps.pairs[p] = products.overlaps.pairs[p] * mask;
    if (T::kOutputs)
      products.scores.pairs[p] = products.scores.pairs[p] * mask * (norms[p] * q_scale);
  }
  if (T::kOutputs) Finish(products.scores);
}

// Calls `pass_turn` once the part that is heaviest in arithmetic is over.
template <typename T, typename PassTurn>
__device__ __forceinline__ void PrepareChunk(const OperatorSpec& spec, float rate, int tokens,
                                             Stage<T>& stage, typename Shared<T>::Scratch& scratch,
                                             PassTurn pass_turn) {
  Products products;
  products.query_squares = products.key_squares = {};
  bool repeats = false;
  if constexpr (T::kChannelDecay) {
    if constexpr (T::kDelta) repeats = RawKeysRepeat(stage);
    const DiagonalBlock diagonal =
        DecayWithinBlocks(spec, rate, tokens, repeats, stage, scratch, products);
    pass_turn();
    DecayAcrossBlocks(spec, diagonal, repeats, stage, scratch, products);
  } else if constexpr (T::kDelta || T::kOutputs) {
    MultiplyInputs(stage, products);
    pass_turn();
  }

  if constexpr (T::kTrapezoid) {
    Store(WeighScores(spec.q_scale, products.scores, stage), stage.scores[0]);
  } else if constexpr (T::kDelta) {
    WeighProducts(spec.q_scale, products, stage);
  } else if constexpr (T::kOutputs) {
    StoreScores(spec.q_scale, products.scores, stage);
  }

  // The keys' last step needs a barrier on each side. The inversion has both, and idle warps
  // between.
  if constexpr (T::kDelta) {
    const RowValues norms = InverseNorms(products.key_squares);
    if (!T::kChannelDecay) repeats = HasRepeats(products.overlaps, norms, stage.heads[0]);
    FindInverse(products.overlaps, norms, stage);
    if constexpr (T::kChannelDecay) DecayKeysToEnd(spec, stage, scratch);

    repeats = SyncWarpgroupOr(repeats);  // Also since the terms replace the scratch.
    if (Thread() == 0) stage.keys_repeat = repeats;
    StoreTwoTerms(products.overlaps, stage.inverse.terms);
    if constexpr (T::kOutputs) {
      Store(repeats ? FoldInverse(products.scores, stage.inverse.terms) : Round(products.scores),
            stage.scores[0]);
    }
  } else if constexpr (T::kChannelDecay) {
    SyncWarpgroup();
    DecayKeysToEnd(spec, stage, scratch);
    SyncWarpgroup();
  }
}

template <typename T>
__device__ __forceinline__ void Prepare(const OperatorView& op, const Task& task, int preparer,
                                        Shared<T>& shared) {
  auto& scratch = shared.scratch[preparer];
  float rate = 0;
  Optional<T::kTrapezoid, Turner<T>> turner;
  if constexpr (T::kTrapezoid) {
    turner.LoadParameters(op, task.head);
  } else if constexpr (T::kPrepares && T::kErases) {
    LoadEraseParameters(op, task.head, scratch);
  } else if constexpr (T::kPrepares && T::kChannelDecay) {
    static_assert(kMaxKeyDim == kWarpgroup);
    const int channel = min(Thread(), T::KeyDim(op.spec) - 1);  // Any bias will do for padding.
    const GateParameters gate =
        LoadGateParameters(op, task.head, task.head * T::KeyDim(op.spec) + channel);
    rate = gate.rate;
    scratch.biases[Thread()] = gate.bias * kLog2E;
    SyncWarpgroup();
  }
  std::conditional_t<T::kCramped, const int&, const int> tokens = task.tokens;
  for (int chunk = preparer; chunk * kTile < tokens; chunk += T::kPreparers) {
    Stage<T>& stage = shared.StageOf(chunk);
    // Side by side in the same part, two preparers would compete and then both stand idle.
    if (T::kPreparers > 1 && chunk > 0) shared.turn.wait((chunk - 1) % 2);
    stage.loaded.wait(shared.ParityOf(chunk));
    CleanInputs(op.spec.dtype, tokens - chunk * kTile, stage);
    const auto pass_turn = [&] {
      if (T::kPreparers > 1) shared.turn.arrive();
    };
    if constexpr (T::kTrapezoid) {
      turner.Turn(op, task, chunk, shared, scratch, pass_turn);
      FenceAsync();
      SyncWarpgroup();
      PrepareChunk(op.spec, rate, tokens - chunk * kTile, stage, scratch, [] {});
    } else if constexpr (T::kPrepares && T::kErases) {
      PrepareErasure(op.spec, tokens - chunk * kTile, stage, scratch, pass_turn);
    } else if constexpr (T::kPrepares) {
      PrepareChunk(op.spec, rate, tokens - chunk * kTile, stage, scratch, pass_turn);
    }
    FenceAsync();
    stage.prepared.arrive();
  }
}

}  // namespace rondo::cuda::chunk
