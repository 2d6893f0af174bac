// The gating warpgroup, which applies a ScanNorm to each chunk's outputs and stores them. With y an
// output and z its gate,
//
//   x = y * silu(z)        out = weight * x        squares = Σ x², for each part of a token
//
// Work. Eight lanes take a token's 128 bytes of the band, so four hold a part. The gates go
// straight to registers, one chunk ahead, because room for them would cost the ring a stage.
//
// Precision. fp32.
#pragma once

#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/cuda/wide_product/launch.h"

namespace rondo::cuda::chunk {

template <typename T>
__device__ __forceinline__ void GateOutputs(const Arguments& arguments, const Task& task,
                                            Shared<T>& shared) {
  constexpr int kStripWidth = 8;
  using F = Format<__nv_bfloat16, kStripWidth>;
  using GatedStrip = F::Values;
  constexpr int kTokens = 4;  // A thread's consecutive tokens of a chunk.
  constexpr int kPrefetchTokens = 3 * kTile;
  static_assert(T::kBands == 1 && WideNorm::kPartColumns == 4 * kStripWidth);
  const ScanNorm& norm = arguments.norm;
  const int first = Thread() / 8 * kTokens;
  const int own = Thread() % kTokens;  // The token that the thread prefetches and sums up.
  const int band_column = Thread() % 8 * kStripWidth;
  const int column = task.first_row + band_column;
  const GatedStrip weights = F::Fp32::Load(norm.weight + column);

  // These move on by a chunk at a time.
  const Batch& batch = arguments.batch;
  const auto row_bytes = static_cast<unsigned>(batch.op.record.input_bytes);
  const int64_t row = task.first_token + first;
  const std::byte* gates = batch.input + row * row_bytes + norm.gate + column * 2;
  std::byte* outputs = batch.output + row * row_bytes + column * 2;
  float* squares = norm.squares + column / WideNorm::kPartColumns * norm.pitch + row + own;
  const int tokens = task.tokens;
  int tokens_left = tokens - first;

  F::Bits next_gates[kTokens] = {};
  const auto fetch_gates = [&](int left) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t < left) next_gates[t] = F::Fetch(gates + t * row_bytes);
    }
    if (own + kPrefetchTokens < left) PrefetchToL2(gates + (own + kPrefetchTokens) * row_bytes);
    gates += kTile * row_bytes;
  };
  fetch_gates(tokens_left);
#pragma unroll 1
  for (int chunk = 0; chunk * kTile < tokens; ++chunk) {
    GatedStrip silu[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t)
      silu[t] = Activate(Activation::kSilu, F::Widen(next_gates[t]));
    fetch_gates(tokens_left - kTile);

    shared.SyncOf(chunk).consumed.wait(shared.ParityOf(chunk));
    uint4 scanned[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t)
      scanned[t] = shared.StageOf(chunk).values[0].At(first + t, band_column);
    shared.GatedOf(chunk).arrive();

    float own_sum = 0;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const GatedStrip y = F::Widen({scanned[t]});
      float sum = 0;
      const GatedStrip results = MakeStrip<kStripWidth>([&](int i) {
        const float x = y[i] * silu[t][i];
        sum = __fmaf_rn(x, x, sum);
        return x * weights[i];
      });
      if (t < tokens_left) F::Store(results, outputs + t * row_bytes);
      sum = SumOverRow(sum);
      if (t == own) own_sum = sum;
    }
    if (own < tokens_left) *squares = own_sum;
    outputs += kTile * row_bytes;
    squares += kTile;
    tokens_left -= kTile;
  }
}

}  // namespace rondo::cuda::chunk
