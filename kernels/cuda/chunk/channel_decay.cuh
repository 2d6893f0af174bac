// Prepares a chunk of `kda` or `gla`: Q K^T and K K^T under a decay for each channel, for gates of
// any size.
//
// The factor exp(G_i - G_j) differs by channel, so it has to be shared out between row i and column
// j before the product. exp(G_i) and exp(-G_j) would overflow. Instead, halve the chunk again and
// again: tokens j < i are first separated by exactly one boundary, and the decays from j to that
// boundary and from there to i are both at most 1. Each level of halving is then an ordinary
// product, and its factors are plain products of the tokens' decays, with no sum to cancel.
//
// A warp takes a block of 16 tokens. The four levels within the block stay in its registers; the
// blocks then meet through shared memory.
#pragma once

#include "kernels/cuda/chunk/delta.cuh"
#include "kernels/cuda/chunk/repeats.cuh"
#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/quick_gates.cuh"

namespace rondo::cuda::chunk {
namespace internal {

// The decayed products. Only `kda` has the last two.
struct Products {
  Accumulator scores;       // Q K^T.
  Accumulator gram;         // K K^T.
  RowValues query_squares;  // A thread's share of each row's sum of squares.
};

__device__ __forceinline__ float2 ShuffleXor(float2 pair, int lanes) {
  return {__shfl_xor_sync(~0U, pair.x, lanes), __shfl_xor_sync(~0U, pair.y, lanes)};
}

template <typename Factor>
__device__ __forceinline__ Fragment Scaled(const Fragment& x, Factor factor) {
  return MakeFragment([&](int p) { return Unpack(x.pairs[p]) * factor(p); });
}

// The rounding error of Scaled.
template <typename Factor>
__device__ __forceinline__ Fragment ScaledRemainder(const Fragment& x, Factor factor) {
  return MakeFragment([&](int p) { return Remainder(Unpack(x.pairs[p]) * factor(p)); });
}

// An 8 x 8 square of both products.
struct Square {
  float2 scores;
  float2 gram;

  // Adds rows `row_half` of q and k times rows `column_half` of `columns`. q and k are stacked
  // into one operand, since only the squares on the diagonal are wanted.
  __device__ __forceinline__ void Add(const Fragment& q, const Fragment& k, const Fragment& columns,
                                      int row_half, int column_half) {
    const int h = row_half;
    MultiplyHalf(scores, gram, {q.pairs[h], k.pairs[h], q.pairs[h + 2], k.pairs[h + 2]}, columns,
                 column_half);
  }
};

// A warp's diagonal block.
struct DiagonalBlock {
  Square same_token[2];
  Square within_eight[3][2];  // By level, and by half of the block.
  Square across_eights;

  // Pair p of the block. Each entry comes from the level of halving that separates its two tokens.
  __device__ __forceinline__ float2 Pair(int p, float2 Square::* matrix) const {
    if (p == 1) return across_eights.*matrix;
    if (p == 2) return {};
    const unsigned lane = NoHoist(Lane());
    const int row = lane / 4;
    const auto entry = [&](int column, float float2::* part) {
      float value = same_token[p / 2].*matrix.*part;
#pragma unroll
      for (int level = 0; level < 3; ++level) {
        if ((row ^ column) >= (1 << level)) value = within_eight[level][p / 2].*matrix.*part;
      }
      return column <= row ? value : 0;
    };
    return {entry(lane % 4 * 2, &float2::x), entry(lane % 4 * 2 + 1, &float2::y)};
  }
};

template <typename T, typename PairAt>
__device__ __forceinline__ void StoreKeys(Stage<T>& stage, int slab, PairAt key_at) {
  const Fragment rounded = MakeFragment(key_at);
  StoreSlab(rounded, stage.keys, slab);
  if constexpr (T::kDelta) {
    StoreSlab(MakeFragment([&](int p) { return key_at(p) - Unpack(rounded.pairs[p]); }),
              stage.key_remainders, slab);
  }
}

// Multiplies the factors of a thread's channels by a block's decay.
__device__ __forceinline__ void DecayOver(const ChannelScratch& scratch, int block, int slab,
                                          float2 (&factors)[2]) {
  factors[0] = factors[0] * AtColumns(scratch.block_decay[block] + slab * kBlock, 0);
  factors[1] = factors[1] * AtColumns(scratch.block_decay[block] + slab * kBlock, 2);
}

// Adds 16 channels to the diagonal block, and leaves q and k decayed within the block.
template <bool TwoTerms, typename T>
__device__ __forceinline__ void DecaySlabWithinBlock(const OperatorSpec& spec, Gate gate,
                                                     float rate, int tokens, int slab,
                                                     Stage<T>& stage, ChannelScratch& scratch,
                                                     DiagonalBlock& diagonal, Products& products) {
  const int lane = NoHoist(Lane());
  const Fragment g = LoadSlab(stage.gates, Warp(), slab);
  const Fragment q = T::kOutputs ? LoadSlab(stage.queries, Warp(), slab) : Fragment{};
  const Fragment k = LoadSlab(stage.keys, Warp(), slab);
  if constexpr (T::kDelta && T::kOutputs) AddSquares(products.query_squares, q);
  float2 logs[4];
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    const float2 raw = UnpackInput(spec, g.pairs[p]);
    const float2 bias = AtColumns(scratch.biases + slab * kBlock, p);
    logs[p] = {LogDecay2(gate, spec, rate, bias.x, raw.x),
               LogDecay2(gate, spec, rate, bias.y, raw.y)};
  }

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

  // The state's own decay comes from the logarithms: products round at every token, which would
  // add up over a long sequence of slow gates.
  const auto at_channel = [&](auto& of_blocks, int p) -> float2& {
    return reinterpret_cast<float2&>(of_blocks[Warp()][slab * kBlock + PairColumn(p)]);
  };
#pragma unroll
  for (int p = 0; p < 4; p += 2) {
    float2 log = logs[p] + logs[p + 1];
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2) log = log + ShuffleXor(log, lanes);
    if (lane < 4) at_channel(scratch.block_log_decay, p) = log;
  }

  const auto decayed_q = [&] {
    return T::kOutputs ? Scaled(q, [&](int p) { return before[p]; }) : q;
  };
  // Calls add(q, k, columns) for each product of a level's terms.
  const auto multiply = [&](auto key_factor, auto add) {
    if (!T::kOutputs && !T::kDelta) return;
    const Fragment level_q = decayed_q();
    const Fragment level_k = Scaled(k, key_factor);
    add(level_q, level_k, level_k);
    if (TwoTerms) {
      FenceSchedule();  // Otherwise ptxas mixes the levels, and runs out of registers.
      const Fragment k_remainder = ScaledRemainder(k, key_factor);
      add(level_q, level_k, k_remainder);
      add(ScaledRemainder(q, [&](int p) { return before[p]; }), k_remainder, level_k);
    }
  };

  if (T::kOutputs) {
    diagonal.same_token[0].Add(q, k, k, 0, 0);
    diagonal.same_token[1].Add(q, k, k, 1, 1);
  }
#pragma unroll
  for (int level = 0; level < 3; ++level) {
    const int lanes = 4 << level;
    const bool later = (lane & lanes) != 0;
    const auto to_boundary = [&](int p) { return later ? before[p] : after[p]; };
    multiply(to_boundary, [&](const auto&... terms) {
      diagonal.within_eight[level][0].Add(terms..., 0, 0);
      diagonal.within_eight[level][1].Add(terms..., 1, 1);
    });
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
  multiply(to_middle, [&](const auto&... terms) { diagonal.across_eights.Add(terms..., 1, 0); });
#pragma unroll
  for (int p = 0; p < 4; p += 2) {
    before[p + 1] = before[p + 1] * whole[p];
    after[p] = after[p] * whole[p + 1];
    if (lane < 4) at_channel(scratch.block_decay, p) = whole[p] * whole[p + 1];
  }

  if (T::kOutputs) StoreSlab(decayed_q(), stage.queries, slab);
  if (T::kDelta) StoreSlab(Scaled(k, [&](int p) { return before[p]; }), stage.gates, slab);
  StoreKeys(stage, slab, [&](int p) { return Unpack(k.pairs[p]) * after[p]; });
}

// Adds 16 channels to the blocks left of the diagonal, and leaves q and k decayed from the chunk's
// start.
template <int Block, typename T>
__device__ __forceinline__ void DecaySlabAcrossBlocks(int slab, Stage<T>& stage,
                                                      ChannelScratch& scratch, Products& products) {
  const Fragment block_q = T::kOutputs ? LoadSlab(stage.queries, Warp(), slab) : Fragment{};
  const Fragment block_k = T::kDelta ? LoadSlab(stage.gates, Warp(), slab) : Fragment{};
  Fragment q = block_q;
  Fragment k = block_k;
  float2 earlier[2] = {{1, 1}, {1, 1}};
#pragma unroll
  for (int block = Block - 1; block >= 0; --block) {
    const Fragment columns = LoadSlab(stage.keys, block, slab);
    if (T::kOutputs) MultiplyBlocks(&products.scores.pairs[4 * block], q, columns);
    if (T::kDelta) MultiplyBlocks(&products.gram.pairs[4 * block], k, columns);
    DecayOver(scratch, block, slab, earlier);
    q = MakeFragment([&](int p) { return Unpack(block_q.pairs[p]) * earlier[p / 2]; });
    k = MakeFragment([&](int p) { return Unpack(block_k.pairs[p]) * earlier[p / 2]; });
  }

  if (Block > 0) {
    if (T::kOutputs) StoreSlab(q, stage.queries, slab);
    if (T::kDelta) StoreSlab(k, stage.gates, slab);
  }
}

// Adds what DecaySlabAcrossBlocks will lose by rounding its columns and q.
template <int Block, typename T>
__device__ __forceinline__ void AddRemaindersAcrossBlocks(int slab, Stage<T>& stage,
                                                          ChannelScratch& scratch,
                                                          Products& products) {
  const Fragment q = LoadSlab(stage.queries, Warp(), slab);
  const Fragment k = LoadSlab(stage.gates, Warp(), slab);
  float2 earlier[2] = {{1, 1}, {1, 1}};
  const auto factor = [&](int p) { return earlier[p / 2]; };
#pragma unroll
  for (int block = Block - 1; block >= 0; --block) {
    const Fragment remainders = LoadSlab(stage.key_remainders, block, slab);
    MultiplyBlocks(&products.gram.pairs[4 * block], Scaled(k, factor), remainders);
    if constexpr (T::kOutputs) {
      float2* scores = &products.scores.pairs[4 * block];
      MultiplyBlocks(scores, Scaled(q, factor), remainders);
      if (block < Block - 1)
        MultiplyBlocks(scores, ScaledRemainder(q, factor), LoadSlab(stage.keys, block, slab));
    }
    DecayOver(scratch, block, slab, earlier);
  }
}

// Completes the rows of both products that warp `Block` has.
template <int Block, typename T>
__device__ __forceinline__ void CompleteRowOfBlocks(int slabs, const DiagonalBlock& diagonal,
                                                    bool repeats, Stage<T>& stage,
                                                    ChannelScratch& scratch, Products& products) {
#pragma unroll
  for (int p = 0; p < kPairs; ++p) {
    const bool mine = p / 4 == Block;
    products.scores.pairs[p] = mine ? diagonal.Pair(p % 4, &Square::scores) : float2{};
    products.gram.pairs[p] = mine ? diagonal.Pair(p % 4, &Square::gram) : float2{};
  }
  if constexpr (T::kDelta) {
#pragma unroll 1
    for (int slab = 0; repeats && slab < slabs; ++slab)
      AddRemaindersAcrossBlocks<Block>(slab, stage, scratch, products);
  }
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab)
    DecaySlabAcrossBlocks<Block>(slab, stage, scratch, products);
}

// The first of three steps. No warp may still be using `scratch`. If keys repeat (repeats.cuh), the
// products' factors have two terms.
template <typename T>
__device__ __forceinline__ DiagonalBlock DecayWithinBlocks(const OperatorSpec& spec, float rate,
                                                           int tokens, bool repeats,
                                                           Stage<T>& stage, ChannelScratch& scratch,
                                                           Products& products) {
  DiagonalBlock diagonal{};
  const auto within_block = [&](Gate gate, auto two_terms) {
#pragma unroll 1
    for (int slab = 0; slab < SlabsOf<T>(spec); ++slab) {
      DecaySlabWithinBlock<two_terms.value>(spec, gate, rate, tokens, slab, stage, scratch,
                                            diagonal, products);
    }
  };
  if (T::kDelta && repeats) {
    within_block(spec.gate, std::true_type{});
  } else if (!T::kDelta || spec.gate == Gate::kLog) {
    within_block(Gate::kLog, std::false_type{});
  } else if (spec.gate == Gate::kSoftplus) {
    within_block(Gate::kSoftplus, std::false_type{});
  } else {
    within_block(Gate::kBounded, std::false_type{});
  }
  if constexpr (T::kDelta) {
#pragma unroll 1
    for (int slab = SlabsOf<T>(spec); slab < kSlabs; ++slab)
      StoreSlab({}, stage.key_remainders, slab);
  }
  return diagonal;
}

// The second step completes the products, decayed and lower-triangular. It leaves Q * exp(G) in the
// stage's queries, K * exp(G) in its gates, and exp(G_C) in its chunk_decay.
template <typename T>
__device__ __forceinline__ void DecayAcrossBlocks(const OperatorSpec& spec,
                                                  const DiagonalBlock& diagonal, bool repeats,
                                                  Stage<T>& stage, ChannelScratch& scratch,
                                                  Products& products) {
  SyncWarpgroup();

  float log_decay = 0;
#pragma unroll
  for (const auto& block : scratch.block_log_decay) log_decay += block[Thread()];
  stage.chunk_decay[Thread()] = Thread() < T::KeyDim(spec) ? Exp2(log_decay) : 0;
  SpecializeByWarp([&](auto warp) {
    CompleteRowOfBlocks<warp.value>(SlabsOf<T>(spec), diagonal, repeats, stage, scratch, products);
  });
}

// The last step leaves K * exp(G_C - G) in the stage's keys. Every warp must have finished the
// second.
template <typename T>
__device__ __forceinline__ void DecayKeysToEnd(const OperatorSpec& spec, Stage<T>& stage,
                                               const ChannelScratch& scratch) {
  if (Warp() == kBlocks - 1) return;
#pragma unroll 2
  for (int slab = 0; slab < SlabsOf<T>(spec); ++slab) {
    const Fragment keys = LoadSlab(stage.keys, Warp(), slab);
    Fragment remainders = {};
    if constexpr (T::kDelta) remainders = LoadSlab(stage.key_remainders, Warp(), slab);
    float2 later[2] = {{1, 1}, {1, 1}};
#pragma unroll
    for (int block = 1; block < kBlocks; ++block) {
      if (block > Warp()) DecayOver(scratch, block, slab, later);
    }
    StoreKeys(stage, slab, [&](int p) {
      const float2 key = Unpack(keys.pairs[p]);
      return (T::kDelta ? key + Unpack(remainders.pairs[p]) : key) * later[p / 2];
    });
  }
}

// Puts the keys' inverse norms into key_scale, and returns whether keys repeat, which `kda` must
// know before it decays them. Synchronises the warpgroup.
template <typename T>
__device__ __forceinline__ bool MeasureKeys(Stage<T>& stage) {
  Accumulator gram;
  BeginProducts();
  MultiplyTransposed(gram, stage.keys, stage.keys);
  CommitProducts();
  WaitProducts(gram);
  const RowValues norms = InverseNorms(DiagonalOf(gram));
  StoreRows(norms, stage.heads[0].key_scale);
  const RowValues beta = LoadRows(stage.heads[0].beta);
  WeighGram(gram, beta, norms);
  return SyncWarpgroupOr(HasRepeats(gram, beta));
}

}  // namespace internal

// Calls `start_next_preparer` once the part that is heaviest in arithmetic is over.
template <typename T, typename StartNextPreparer>
__device__ __forceinline__ void PrepareChannelDecay(const OperatorSpec& spec, float rate,
                                                    int tokens, Stage<T>& stage,
                                                    ChannelScratch& scratch,
                                                    StartNextPreparer start_next_preparer) {
  internal::Products products;
  products.query_squares = {};
  bool repeats = false;
  if constexpr (T::kDelta) repeats = internal::MeasureKeys(stage);
  const internal::DiagonalBlock diagonal =
      internal::DecayWithinBlocks(spec, rate, tokens, repeats, stage, scratch, products);
  start_next_preparer();
  internal::DecayAcrossBlocks(spec, diagonal, repeats, stage, scratch, products);

  // DecayKeysToEnd needs a barrier on each side. With the delta rule, the steps around it have
  // them.
  if constexpr (T::kDelta) {
    HeadVectors& vectors = stage.heads[0];
    if constexpr (T::kOutputs) {
      const RowValues norms = InverseNorms(SumOverRows(products.query_squares));
      StoreRows(LoadRows(vectors.query_scale) * norms, vectors.query_scale);
      ScaleRows(products.scores, norms * spec.q_scale);
      ComputeNow(products.scores);
    }
    const RowValues beta = LoadRows(vectors.beta);
    const RowValues norms = LoadRows(vectors.key_scale);
    WeighGram(products.gram, beta, norms);
    InvertUnitLower<T>(products.gram, stage.inverse.scratch);
    ScaleRows(products.gram, beta * norms);
    internal::DecayKeysToEnd(spec, stage, scratch);
    StoreMatrices(products.gram, products.scores, repeats, stage);
  } else {
    if constexpr (T::kOutputs) {
      Store(MakeOperand([&](int p) { return products.scores.pairs[p] * spec.q_scale; }),
            stage.scores[0]);
    }
    SyncWarpgroup();
    internal::DecayKeysToEnd(spec, stage, scratch);
    SyncWarpgroup();
  }
}

}  // namespace rondo::cuda::chunk
