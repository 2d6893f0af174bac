// A chunk of `rwkv7`, whose keys have at most 64 channels.
//
// Legend, beside kernel.cuh's. R: the queries. A: the unit keys, kappa. B: rho kappa, under which a
// token erases. G': G one token earlier. The key under which a token adds its value is split as
// c B + E, with E orthogonal to B. In trained models the two keys are nearly parallel, and when
// tokens repeat, what one adds the next erases. Under one key, those cancel before any rounding.
// A's products are under the decay exp(G'_i - G_j), and keep only j < i.
//
//   T = (I + A ~ B^T)^-1
//   N = diag(c) - A ~ E^T
//   W = N V - (A exp G') S^T
//   O = (R exp G) S^T + ((R ~ B^T) T) W + (R ~ E^T) V
//   S = (S + W^T (T^T (B exp -G)) + V^T (E exp -G)) exp(G_C)
//
// The updates T W are never formed, because they cancel when keys repeat (repeats.cuh). Instead,
// preparation multiplies T into the matrices that would multiply T W, with each factor as a sum of
// two bf16 terms.
//
// The sigmoid gate cannot decay a channel below 2^-57 in a chunk. So each decay is shared out as
// exp(G_i) exp(-G_j), and the second factor stays in range. Only the `log` gate can make a chunk
// too steep for that. The scan then takes its tokens one by one, in fp32.
#pragma once

#include "kernels/cuda/chunk/inverse.cuh"
#include "kernels/cuda/chunk/repeats.cuh"
#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/quick_gates.cuh"
#include "kernels/low_rank.h"

namespace rondo::cuda::chunk {
namespace internal {

inline constexpr float kSteepLogDecay = -58;  // Over a chunk, in base 2.

__device__ __forceinline__ float2 Exp2Pair(float2 x) { return {Exp2(x.x), Exp2(x.y)}; }

// Pair p of a tile, with `diagonal` on the diagonal and zeros above it. `row` is BelowDiagonal().
__device__ __forceinline__ float2 LowerPair(int row, int p, float2 below, float2 diagonal) {
  const int distance = row + p % 2 * 8 - p / 2 * 8;
  return {distance > 0    ? below.x
          : distance == 0 ? diagonal.x
                          : 0,
          distance > 1    ? below.y
          : distance == 1 ? diagonal.y
                          : 0};
}

__device__ __forceinline__ Accumulator Lower(Accumulator tile) {
  const int row = BelowDiagonal();
#pragma unroll
  for (int p = 0; p < kPairs; ++p) tile.pairs[p] = LowerPair(row, p, tile.pairs[p], tile.pairs[p]);
  return tile;
}

// Reads a panel of inputs, lets `gate` transform them in place, and clears the rows past the
// segment's end.
template <typename GateOf>
__device__ __forceinline__ Accumulator ReadGates(const OperatorSpec& spec, int tokens, Panel& panel,
                                                 GateOf gate) {
  Operand raw;
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) raw.blocks[b] = LoadBlock(panel, Warp(), b);
  Accumulator tile;
  if (spec.dtype == DType::kFp16) {
#pragma unroll
    for (int p = 0; p < kPairs; ++p) tile.pairs[p] = UnpackFp16(raw[p]);
  } else {
#pragma unroll
    for (int p = 0; p < kPairs; ++p) tile.pairs[p] = Unpack(raw[p]);
  }
  gate(tile);
  if (tokens < kTile) {
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
      if (PairRow(p) >= tokens) tile.pairs[p] = {};
    }
  }
  return tile;
}

template <typename Function>
__device__ __forceinline__ void Apply(Accumulator& tile, Function f) {
#pragma unroll
  for (float2& pair : tile.pairs) pair = {f(pair.x), f(pair.y)};
}

// Starts to sum the log-decays down the chunk, as a product with a triangle of ones.
template <typename T>
__device__ __forceinline__ void StartRunningSums(const Accumulator& logs, Stage<T>& stage,
                                                 Operand& ones, Accumulator& sums) {
  Store(Round(logs), stage.gate_terms[0]);
  Store(MakeRemainder([&](int p) { return logs.pairs[p]; }), stage.gate_terms[1]);
  const int row = BelowDiagonal();
  ones = MakeOperand([&](int p) { return LowerPair(row, p, {1, 1}, {1, 1}); });
  sums = {};
  FenceAsync();
  SyncWarpgroup();
  BeginProducts(ones, sums);
  Multiply(sums, ones, stage.gate_terms[1]);
  Multiply(sums, ones, stage.gate_terms[0]);
  CommitProducts();
}

// Two channels of a token's keys. The first two still lack their inverse norm.
struct KeyPairs {
  __device__ KeyPairs(float2 key, float2 rate, const Rwkv7Scratch& scratch, int p) {
    const float2 k_a = AtColumns(scratch.k_a, p);
    unit = key * AtColumns(scratch.k_k, p);
    erasing = unit * rate;
    added = {low_rank::AddedKey(key.x, rate.x, k_a.x), low_rank::AddedKey(key.y, rate.y, k_a.y)};
  }

  float2 unit;
  float2 erasing;
  float2 added;
};

struct KeyScales {
  RowValues inverse_norms;
  RowValues shares;  // c, rounded so that bf16 holds it exactly.
};

__device__ __forceinline__ KeyScales FindKeyScales(Panel& keys, const Accumulator& rates,
                                                   const Rwkv7Scratch& scratch) {
  RowValues squares = {};
  RowValues dots = {};  // Of the added key and the erasing key.
  RowValues erasing_squares = {};
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    const Fragment block = LoadBlock(keys, Warp(), b);
#pragma unroll
    for (int p = 4 * b; p < 4 * b + 4; ++p) {
      const KeyPairs k(Unpack(block.pairs[p % 4]), rates.pairs[p], scratch, p);
      const auto add = [&](RowValues& sums, float2 x, float2 y) {
        sums.of_half[p % 2] = fmaf(x.y, y.y, fmaf(x.x, y.x, sums[p]));
      };
      add(squares, k.unit, k.unit);
      add(dots, k.added, k.erasing);
      add(erasing_squares, k.erasing, k.erasing);
    }
  }
  KeyScales scales;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    constexpr float kLeastSquare = low_rank::kLeastKeyNorm * low_rank::kLeastKeyNorm;
    const float n = rsqrtf(fmaxf(SumOverRow(squares[half]), kLeastSquare));
    // Any c gives the same sum, and a key that barely erases needs none.
    const float share = __fdividef(SumOverRow(dots[half]) * n,
                                   SumOverRow(erasing_squares[half]) * n * n + kNormEpsilon);
    scales.inverse_norms.of_half[half] = n;
    scales.shares.of_half[half] = Unpack(Pack({share, 0})).x;
  }
  return scales;
}

// Stores each token's decays, for a steep chunk. Only the `log` gate makes one, so its inputs are
// log-decays.
template <typename T>
__device__ __forceinline__ void StoreDecays(const OperatorSpec& spec, int tokens, Stage<T>& stage) {
#pragma unroll 1
  for (int i = NoHoist(Thread()); i < kTile * kTile; i += kWarpgroupThreads) {
    const int token = i / kTile;
    const float log = UnpackInput(spec, stage.gates[0].BitsAt(token, i % kTile)).x;
    stage.decays[token][i % kTile] = token < tokens ? low_rank::DecayOf(log) : 1;
  }
}

// Takes a pair from the row above. The threads of the last row send `wrapped` to those of the
// first.
__device__ __forceinline__ float2 FromRowAbove(float2 pair, float2 wrapped) {
  if (Lane() >= 28) pair = wrapped;
  return {__shfl_sync(~0U, pair.x, Lane() + 28), __shfl_sync(~0U, pair.y, Lane() + 28)};
}

// Replaces the warp's rows of the four inputs with what the scan needs.
template <typename T>
__device__ __forceinline__ void DecayInputs(float q_scale, const Accumulator& sums,
                                            const Accumulator& rates, const KeyScales& scales,
                                            Stage<T>& stage, const Rwkv7Scratch& scratch) {
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    const Fragment raw_queries = LoadBlock(stage.queries[0], Warp(), b);
    const Fragment raw_keys = LoadBlock(stage.keys[0], Warp(), b);
    Fragment queries;
    Fragment unit_keys;
    Fragment erasing_keys;
    Fragment erasing_remainders;
    Fragment other_keys;
    float2 upper;  // exp(G), whose last row lies just above the pair's eight.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int p = 4 * b + i;
      const float2 growth = Exp2Pair(sums.pairs[p] * -1);
      const KeyPairs k(Unpack(raw_keys.pairs[i]), rates.pairs[p], scratch, p);
      const float2 decay = Exp2Pair(sums.pairs[p]);
      if (p % 2 == 0) upper = Exp2Pair(AtColumns(scratch.log_decay[Warp()], p));
      const float2 query = Unpack(raw_queries.pairs[i]) * q_scale * decay;
      const float2 unit = k.unit * scales.inverse_norms[p] * FromRowAbove(decay, upper);
      upper = decay;
      const float2 erasing = k.erasing * scales.inverse_norms[p];
      queries.pairs[i] = Pack(query);
      unit_keys.pairs[i] = Pack(unit * -1);
      erasing_keys.pairs[i] = Pack(erasing * growth);
      erasing_remainders.pairs[i] = Pack(Remainder(erasing * growth));
      other_keys.pairs[i] = Pack((k.added - erasing * scales.shares[p]) * growth);
    }
    StoreBlock(queries, stage.queries[0], Warp(), b);
    StoreBlock(unit_keys, stage.gates[0], Warp(), b);
    StoreBlock(erasing_keys, stage.rates[0], Warp(), b);
    StoreBlock(erasing_remainders, stage.value_weights, Warp(), b);
    StoreBlock(other_keys, stage.keys[0], Warp(), b);
  }
}

// Finds N and the three other matrices that multiply W and V, from the decayed inputs.
template <typename T>
__device__ __forceinline__ void FindMatrices(const RowValues& shares, Stage<T>& stage) {
  const Panel& erasing_keys = stage.rates[0];
  const Panel& erasing_remainders = stage.value_weights;
  const auto with_erasing_keys = [&](const Panel& panel) {
    Accumulator product;
    BeginProducts();
    MultiplyTransposed(product, panel, erasing_remainders, Write::kReplace);
    MultiplyTransposed(product, panel, erasing_keys, Write::kAdd);
    CommitProducts();
    WaitProducts(product);
    return product;
  };
  FenceAsync();
  SyncWarpgroup();
  Accumulator inverse = with_erasing_keys(stage.gates[0]);
  InvertUnitLower<T>(inverse, stage.scratch);
  SyncWarpgroup();  // The terms replace the scratch.
  StoreInverse(inverse, stage.inverse);
  Operand residual_scores = FoldInverse(Lower(with_erasing_keys(stage.queries[0])), stage.inverse);

  Accumulator product = {};
  BeginProducts(product, residual_scores);
  MultiplyColumns(product, stage.inverse[0], erasing_remainders);
  MultiplyColumns(product, stage.inverse[1], erasing_keys);
  MultiplyColumns(product, stage.inverse[0], erasing_keys);
  CommitProducts();
  WaitProducts(product);
  SyncWarpgroup();  // The results replace their factors.
  Store(residual_scores, stage.matrices.residual_scores);
  Store(Round(product), stage.rates[0]);

  Accumulator value_weights;
  Accumulator value_scores;
  BeginProducts();
  MultiplyTransposed(value_weights, stage.gates[0], stage.keys[0], Write::kReplace);
  MultiplyTransposed(value_scores, stage.queries[0], stage.keys[0], Write::kReplace);
  CommitProducts();
  WaitProducts(value_weights, value_scores);
  Store(Round(Lower(value_scores)), stage.matrices.value_scores);
  const int row = BelowDiagonal();
  Store(MakeOperand([&](int p) {
          return LowerPair(row, p, value_weights.pairs[p], {shares[p], shares[p]});
        }),
        stage.value_weights);
}

// Scans a steep chunk token by token. Its queries and keys have not been decayed.
template <typename T>
__device__ __forceinline__ void AdvanceByTokens(Stage<T>& stage, Accumulator& state,
                                                Accumulator& output) {
#pragma unroll 1
  for (int token = 0; token < kTile; ++token) {
    const auto at = [&](Panel& panel, int p) { return Unpack(panel.PairAt(token, PairColumn(p))); };
    const auto read_with = [&](Panel& panel) -> RowValues {
      float2 sums[2] = {};
#pragma unroll
      for (int p = 0; p < kPairs; ++p) sums[p % 2] = sums[p % 2] + state.pairs[p] * at(panel, p);
      return {SumOverRow(sums[0].x + sums[0].y), SumOverRow(sums[1].x + sums[1].y)};
    };
    const RowValues values = {Unpack(stage.values[0].BitsAt(token, PairRow(0))).x,
                              Unpack(stage.values[0].BitsAt(token, PairRow(1))).x};
    const RowValues predicted = read_with(stage.gates[0]);
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
      const float update = fmaf(stage.shares[token], values[p], predicted[p]);
      state.pairs[p] = state.pairs[p] * AtColumns(stage.decays[token], p) +
                       at(stage.rates[0], p) * update + at(stage.keys[0], p) * values[p];
    }
    const RowValues read = read_with(stage.queries[0]);
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
      if (PairColumn(p) == token) output.pairs[p].x = read[p];
      if (PairColumn(p) + 1 == token) output.pairs[p].y = read[p];
    }
  }
}

}  // namespace internal

__device__ __forceinline__ void LoadRwkv7Parameters(const OperatorView& op, int head,
                                                    Rwkv7Scratch& scratch) {
  if (Thread() < kTile) {
    const int index = head * op.spec.key_dim + min(Thread(), op.spec.key_dim - 1);
    scratch.k_k[Thread()] = op.k_k[index];
    scratch.k_a[Thread()] = op.k_a[index];
    scratch.log_decay[0][Thread()] = 0;
  }
  SyncWarpgroup();
}

// Calls `start_next_preparer` early, which measured 10% faster than calling it after the heaviest
// part.
template <typename T, typename StartNextPreparer>
__device__ __forceinline__ void PrepareRwkv7(const OperatorSpec& spec, int tokens, Stage<T>& stage,
                                             Rwkv7Scratch& scratch,
                                             StartNextPreparer start_next_preparer) {
  using internal::Apply;
  const Accumulator logs = internal::ReadGates(spec, tokens, stage.gates[0], [&](Accumulator& w) {
    if (spec.gate == Gate::kLog) return Apply(w, [](float x) { return fmaxf(x * kLog2E, -128); });
    Apply(w, [](float x) { return low_rank::kLeastLogDecay * kLog2E * Sigmoid2(x * kLog2E); });
  });
  Operand ones;
  Accumulator sums;
  internal::StartRunningSums(logs, stage, ones, sums);
  start_next_preparer();
  const Accumulator rates = internal::ReadGates(spec, tokens, stage.rates[0], [&](Accumulator& a) {
    if (!spec.beta_as_given) Apply(a, [&](float x) { return QuickBeta(spec, x); });
  });
  WaitProducts(sums, ones);

  bool steep = false;
  if (Lane() >= 28) {
#pragma unroll
    for (int p = 1; p < kPairs; p += 2) {
      reinterpret_cast<float2&>(scratch.log_decay[Warp() + 1][PairColumn(p)]) = sums.pairs[p];
      steep |= fminf(sums.pairs[p].x, sums.pairs[p].y) < internal::kSteepLogDecay;
    }
  }
  const internal::KeyScales scales = internal::FindKeyScales(stage.keys[0], rates, scratch);
  steep = SyncWarpgroupOr(steep);
  if (Thread() == 0) stage.steep = steep;
  if (steep) {
    internal::StoreDecays(spec, tokens, stage);
    if (Lane() % 4 == 0) {
      stage.shares[PairRow(0)] = scales.shares[0];
      stage.shares[PairRow(1)] = scales.shares[1];
    }
    sums = {};
    reinterpret_cast<float2*>(scratch.log_decay[Warp() + 1])[Lane()] = {};
    SyncWarpgroup();
  }
  if (Thread() < kTile) stage.chunk_decay[Thread()] = Exp2(scratch.log_decay[kBlocks][Thread()]);
  internal::DecayInputs(spec.q_scale, sums, rates, scales, stage, scratch);
  if (!steep) internal::FindMatrices(scales.shares, stage);
}

// W, O and S of the equations above, transposed as in scan.cuh. `rounded` is `state` as an operand.
template <typename T>
__device__ __forceinline__ void AdvanceRwkv7(Stage<T>& stage, Operand& rounded, Accumulator& state,
                                             Accumulator& output) {
  WaitProducts(state);  // Nothing is pending, but ptxas cannot tell.
  if (stage.steep) return internal::AdvanceByTokens(stage, state, output);
  Operand values = LoadTransposed(stage.values[0]);
  Accumulator residuals;
  BeginProducts(rounded, values, state);
  MultiplyTransposed(residuals, rounded, stage.gates[0], Write::kReplace);
  MultiplyTransposed(residuals, values, stage.value_weights, Write::kAdd);
  MultiplyTransposed(output, rounded, stage.queries[0], Write::kReplace);
  CommitProducts();
  MultiplyTransposed(output, values, stage.matrices.value_scores, Write::kAdd);
  Multiply(state, values, stage.keys[0]);
  CommitProducts();
  WaitProducts<1>(residuals);

  Operand rounded_residuals = Round(residuals);
  BeginProducts(rounded_residuals);
  MultiplyTransposed(output, rounded_residuals, stage.matrices.residual_scores, Write::kAdd);
  Multiply(state, rounded_residuals, stage.rates[0]);
  CommitProducts();
  WaitProducts(output, state);
  ScaleColumns(state, stage.chunk_decay);
}

}  // namespace rondo::cuda::chunk
