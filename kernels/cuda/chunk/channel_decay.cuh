// Q K^T and K K^T under a decay for each channel, for gates of any size.
//
// The factor exp(G_i - G_j) differs by channel, so it has to be shared out between row i and column
// j before the product. exp(G_i) and exp(-G_j) would overflow. Instead, halve the chunk again and
// again: tokens j < i are first parted by exactly one boundary, and the decays from j to that
// boundary and from there to i are both at most 1. Each level of halving is then an ordinary
// product, and its factors are plain products of the tokens' decays, with no sum to cancel.
//
// A warp takes a block of 16 tokens. The four levels within the block stay in its registers; the
// blocks then meet through shared memory.
#pragma once

#include "kernels/cuda/chunk/stage.cuh"

namespace rondo::cuda::chunk {
namespace internal {

inline constexpr int kKeyBlocks = kKeyDim / kBlock;

// A 16-token block of one of the 64 x 128 matrices. `slab` counts 16 channels.
__device__ __forceinline__ Fragment LoadSlab(Panel (&panels)[2], int block, int slab) {
  return LoadBlock(panels[slab / kBlocks], block, slab % kBlocks);
}

template <typename PairAt>
__device__ __forceinline__ Fragment MakeFragment(PairAt pair_at) {
  return {Pack(pair_at(0)), Pack(pair_at(1)), Pack(pair_at(2)), Pack(pair_at(3))};
}

__device__ __forceinline__ void StoreSlab(const Fragment& fragment, Panel (&panels)[2], int slab) {
  StoreBlock(fragment, panels[slab / kBlocks], Warp(), slab % kBlocks);
}

__device__ __forceinline__ float2 ShuffleXor(float2 pair, int lanes) {
  return {__shfl_xor_sync(~0U, pair.x, lanes), __shfl_xor_sync(~0U, pair.y, lanes)};
}

// log2(1 + 2^y). Slow gates need its relative accuracy far below 0, where 1 + 2^y rounds too much.
__device__ __forceinline__ float Softplus2(float y) {
  const float e = Exp2(-fabsf(y));
  float log;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(log) : "f"(1 + e));
  return fmaxf(y, 0) + (e < 1.0F / 128 ? e * (kLog2E - kLog2E / 2 * e) : log);
}

// LogDecay of kernels/gates.h in base 2, on the special-function unit, to five digits.
__device__ __forceinline__ void LogDecays(const OperatorView& op, int head, int slab,
                                          const Fragment& raw, float2 (&logs)[4]) {
  const auto for_each = [&](auto map) {
#pragma unroll
    for (int p = 0; p < 4; ++p) logs[p] = map(p);
  };
  if (op.spec.dtype == DType::kFp16) {
    for_each([&](int p) { return UnpackFp16(raw.pairs[p]); });
  } else {
    for_each([&](int p) { return Unpack(raw.pairs[p]); });
  }
  if (op.spec.gate == Gate::kLog) return for_each([&](int p) { return logs[p] * kLog2E; });

  const float rate = __ldg(op.rate + head);
  const float* biases = op.dt_bias + head * kKeyDim + slab * kBlock;
  for_each([&](int p) {
    return (logs[p] + __ldg(reinterpret_cast<const float2*>(biases + PairColumn(p)))) * kLog2E;
  });
  if (op.spec.gate == Gate::kSoftplus) {
    return for_each([&](int p) { return float2{Softplus2(logs[p].x), Softplus2(logs[p].y)} * -rate; });
  }
  const auto bounded = [&](float y) {
    float sigmoid;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + Exp2(-rate * y)));
    return op.spec.lower_bound * kLog2E * sigmoid;
  };
  for_each([&](int p) { return float2{bounded(logs[p].x), bounded(logs[p].y)}; });
}

// An 8 x 8 square of both products.
struct Square {
  float2 scores;
  float2 overlaps;

  // Adds rows `row_half` of q and k times rows `column_half` of k. The two matrices are stacked
  // into one operand, since only the squares on the diagonal are wanted.
  __device__ __forceinline__ void Add(const Fragment& q, const Fragment& k, int row_half,
                                      int column_half) {
    const int h = row_half;
    MultiplyHalf(scores, overlaps, {q.pairs[h], k.pairs[h], q.pairs[h + 2], k.pairs[h + 2]}, k,
                 column_half);
  }
};

// A warp's diagonal block.
struct DiagonalBlock {
  Square same_token[2];
  Square within_eight[3][2];  // By level, and by half of the block.
  Square across_eights;

  // Pair p of the block, from the level at which its tokens part.
  __device__ __forceinline__ float2 Pair(int p, float2 Square::* matrix) const {
    if (p == 1) return across_eights.*matrix;
    if (p == 2) return {};
    const auto entry = [&](int column, float float2::* part) {
      const int row = Lane() / 4;
      float value = same_token[p / 2].*matrix.*part;
#pragma unroll
      for (int level = 0; level < 3; ++level) {
        if ((row ^ column) >= (1 << level)) value = within_eight[level][p / 2].*matrix.*part;
      }
      return column <= row ? value : 0;
    };
    return {entry(PairColumn(0), &float2::x), entry(PairColumn(0) + 1, &float2::y)};
  }
};

// Adds 16 channels to the diagonal block, and leaves q and k decayed within the block.
template <typename T>
__device__ __forceinline__ void DecayWithinBlock(const OperatorView& op, int head, int tokens,
                                                 int slab, Stage<T>& stage, ChannelScratch& scratch,
                                                 DiagonalBlock& diagonal) {
  const Fragment q = LoadSlab(stage.queries, Warp(), slab);
  const Fragment k = LoadSlab(stage.keys, Warp(), slab);
  float2 logs[4];
  LogDecays(op, head, slab, LoadSlab(stage.gates, Warp(), slab), logs);

  // For the group of tokens that a token is in so far: the decay from the group's start through the
  // token, from after the token to the group's end, and over the whole group.
  float2 before[4];
  float2 after[4];
  float2 whole[4];
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    if (PairRow(p) >= tokens) logs[p] = {};
    before[p] = whole[p] = {Exp2(logs[p].x), Exp2(logs[p].y)};
    after[p] = {1, 1};
  }
  const auto scaled = [](const Fragment& x, auto factor) {
    return MakeFragment([&](int p) { return Unpack(x.pairs[p]) * factor(p); });
  };

  diagonal.same_token[0].Add(q, k, 0, 0);
  diagonal.same_token[1].Add(q, k, 1, 1);
#pragma unroll
  for (int level = 0; level < 3; ++level) {
    const int lanes = 4 << level;
    const bool later = (Lane() & lanes) != 0;
    const auto to_boundary = [&](int p) { return later ? before[p] : after[p]; };
    const Fragment level_q = scaled(q, [&](int p) { return before[p]; });
    const Fragment level_k = scaled(k, to_boundary);
    diagonal.within_eight[level][0].Add(level_q, level_k, 0, 0);
    diagonal.within_eight[level][1].Add(level_q, level_k, 1, 1);
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      const float2 other = ShuffleXor(whole[p], lanes);
      if (later) {
        before[p] = before[p] * other;
      } else {
        after[p] = after[p] * other;
      }
      whole[p] = whole[p] * other;
    }
  }

  // Odd pairs are the later eight tokens.
  const auto to_middle = [&](int p) { return p % 2 == 1 ? before[p] : after[p]; };
  diagonal.across_eights.Add(scaled(q, to_middle), scaled(k, to_middle), 1, 0);
#pragma unroll
  for (int p = 0; p < 4; p += 2) {
    before[p + 1] = before[p + 1] * whole[p];
    after[p] = after[p] * whole[p + 1];

    // The state's own decay comes from the logarithms: products round at every token, which would
    // add up over a long sequence of slow gates.
    float2 log = logs[p] + logs[p + 1];
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2) log = log + ShuffleXor(log, lanes);
    if (Lane() < 4) {
      const int channel = slab * kBlock + PairColumn(p);
      reinterpret_cast<float2&>(scratch.block_decay[Warp()][channel]) = whole[p] * whole[p + 1];
      reinterpret_cast<float2&>(scratch.block_log_decay[Warp()][channel]) = log;
    }
  }

  const auto from_start = [&](int p) { return before[p]; };
  StoreSlab(scaled(q, from_start), stage.queries, slab);
  if (T::kDelta) StoreSlab(scaled(k, from_start), stage.gates, slab);
  const Fragment ending = scaled(k, [&](int p) { return after[p]; });
  StoreSlab(ending, scratch.keys, slab);
  if (T::kDelta) {
    // Repeated keys make the delta rule's updates cancel, so these keys must be rounded only once:
    // keep what the first rounding lost.
    StoreSlab(MakeFragment([&](int p) {
                return Unpack(k.pairs[p]) * after[p] - Unpack(ending.pairs[p]);
              }),
              stage.keys, slab);
  }
}

// Adds 16 channels to the blocks left of the diagonal, and leaves q and k decayed within the chunk.
template <typename T>
__device__ __forceinline__ void DecayAcrossBlocks(int slab, Stage<T>& stage, ChannelScratch& scratch,
                                                  Accumulator& scores, Accumulator& overlaps) {
  const auto decay_over = [&](int block, float2(&factor)[2]) {
    factor[0] = factor[0] * AtColumns(scratch.block_decay[block] + slab * kBlock, 0);
    factor[1] = factor[1] * AtColumns(scratch.block_decay[block] + slab * kBlock, 2);
  };

  const Fragment block_q = LoadSlab(stage.queries, Warp(), slab);
  const Fragment block_k = T::kDelta ? LoadSlab(stage.gates, Warp(), slab) : Fragment{};
  Fragment q = block_q;
  Fragment k = block_k;
  float2 earlier[2] = {{1, 1}, {1, 1}};
#pragma unroll
  for (int block = kBlocks - 2; block >= 0; --block) {
    if (block >= Warp()) continue;
    const Fragment columns = LoadSlab(scratch.keys, block, slab);
    MultiplyBlocks(&scores.pairs[4 * block], q, columns);
    if (T::kDelta) MultiplyBlocks(&overlaps.pairs[4 * block], k, columns);
    decay_over(block, earlier);
    q = MakeFragment([&](int p) { return Unpack(block_q.pairs[p]) * earlier[p / 2]; });
    k = MakeFragment([&](int p) { return Unpack(block_k.pairs[p]) * earlier[p / 2]; });
  }
  StoreSlab(q, stage.queries, slab);
  if (T::kDelta) StoreSlab(k, stage.gates, slab);

  float2 later[2] = {{1, 1}, {1, 1}};
#pragma unroll
  for (int block = 1; block < kBlocks; ++block) {
    if (block > Warp()) decay_over(block, later);
  }
  const Fragment ending = LoadSlab(scratch.keys, Warp(), slab);
  const Fragment lost = T::kDelta ? LoadSlab(stage.keys, Warp(), slab) : Fragment{};
  StoreSlab(MakeFragment([&](int p) {
              const float2 key = Unpack(ending.pairs[p]);
              return (T::kDelta ? key + Unpack(lost.pairs[p]) : key) * later[p / 2];
            }),
            stage.keys, slab);
}

}  // namespace internal

// Finds the decayed lower triangles of Q K^T (`scores`) and, for the delta rule, K K^T (`overlaps`).
// Leaves Q * exp(G) in the stage's queries, K * exp(G_C - G) in its keys, K * exp(G) in its gates,
// and exp(G_C) in its chunk_decay. No warp may still be using `scratch`.
template <typename T>
__device__ __forceinline__ void ApplyChannelDecay(const OperatorView& op, int head, int tokens,
                                                  Stage<T>& stage, ChannelScratch& scratch,
                                                  Accumulator& scores, Accumulator& overlaps) {
  internal::DiagonalBlock diagonal{};
#pragma unroll 1
  for (int slab = 0; slab < internal::kKeyBlocks; ++slab) {
    internal::DecayWithinBlock(op, head, tokens, slab, stage, scratch, diagonal);
  }
#pragma unroll
  for (int p = 0; p < kPairs; ++p) {
    const bool mine = p / 4 == Warp();
    scores.pairs[p] = mine ? diagonal.Pair(p % 4, &internal::Square::scores) : float2{};
    overlaps.pairs[p] = mine ? diagonal.Pair(p % 4, &internal::Square::overlaps) : float2{};
  }
  SyncWarpgroup();

  static_assert(kKeyDim == kWarpgroup);
  float log_decay = 0;
#pragma unroll
  for (const auto& block : scratch.block_log_decay) log_decay += block[Thread()];
  stage.chunk_decay[Thread()] = Exp2(log_decay);
#pragma unroll 1
  for (int slab = 0; slab < internal::kKeyBlocks; ++slab) {
    internal::DecayAcrossBlocks(slab, stage, scratch, scores, overlaps);
  }
}

}  // namespace rondo::cuda::chunk
