// The epilogues of the decode GEMM (decode_product.cuh), one for each value of Epilogue. Each takes
// y = scale * sum + bias from an EpilogueThread, and computes
//
//   kStore          out = y, or f(y) in the columns of a Pointwise activation
//   kSummarize      a LogitSummary of each 64 logits, and out = y unless the row is greedy
//   kGate           out = f(y in the gate half) * y in the value half
//   kAddToResidual  residual += addend_scale * y. For a DeferredNorm, also out = weight * residual
//                   and partial sums of residual²
//   kConvolve       out = y, and a convolution of some of its columns (decode_convolution.cuh)
//
// Each epilogue first loads whatever it needs besides the sums, while the mainloop is still
// running. The work that remains is bound by instruction issue, so addresses are computed
// beforehand too.
#pragma once

#include "kernels/cuda/network/decode_epilogue_thread.cuh"
#include "kernels/cuda/network/logit_summary.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/transform_parts.h"

namespace rondo::cuda::decode_product {

// The Pointwise transform of a strip, if it has one.
class StripActivation {
 public:
  __device__ StripActivation(const ProductFusion& fusion, int column) {
#pragma unroll
    for (const Pointwise& stage : fusion.activations) {
      if (static_cast<unsigned>(column - stage.columns.first) >= stage.columns.count) continue;
      exists_ = true;
      function_ = stage.function;
    }
  }

  // Rounds first, as if the strip had been stored.
  __device__ Values Apply(DType dtype, Values x) const {
    if (!exists_) return x;
    Round(dtype, x);
    // A constant function lets the strip's four evaluations overlap.
    const auto apply = [&](Pointwise::Function known) {
      return MakeStrip<kStrip>([&](int i) { return transform::Evaluate(known, x[i]); });
    };
    using enum Pointwise::Function;
    return function_ == kSigmoid ? apply(kSigmoid)
           : function_ == kTanh  ? apply(kTanh)
                                 : apply(kGelu);
  }

 private:
  bool exists_ = false;
  Pointwise::Function function_ = {};
};

template <bool Activates, int Rows>
__device__ __forceinline__ void StoreEpilogue(const EpilogueThread<Rows>& t) {
  constexpr int kAtOnce = EpilogueThread<Rows>::kRowsAtOnce;
  const Columns out = t.arguments().product.out_columns;
  const int output = t.Output();
  const Values bias = t.Bias(output);
  const Destination to = t.To(out.first + output, out.count - output);
  const StripActivation activation(t.arguments().fusion, out.first + output);
  AwaitPredecessor();
  t.ComputeRowScales();
  t.AwaitSums();
  if (output >= out.count) return;
  for (int first = t.first(); first < t.rows(); first += kAtOnce * t.stride()) {
    Values x[kAtOnce];
    t.Outputs(first, t.column(), bias, x);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * t.stride();
      if constexpr (Activates) {
        x[i] = activation.Apply(t.arguments().product.out.dtype, x[i]);
      }
      if (row < t.rows()) to.Store(x[i], row);
    }
  }
}

// The head never uses split-K, so a thread makes a whole summary from its own block's sums.
template <int Rows>
__device__ __forceinline__ void SummarizeEpilogue(const EpilogueThread<Rows>& t) {
  const auto& [logits, predictions, rules, scratch] = t.arguments().fusion.predict;
  const int outputs = t.arguments().tiling.outputs;
  const int first_id = blockIdx.z * outputs;
  AwaitPredecessor();
  if (t.thread() < t.rows()) {
    t.shared().greedy[t.thread()] = predictions[t.BatchRow(t.thread())].greedy;
  }
  t.ComputeRowScales();
  t.AwaitSums();

  if (const int id = first_id + t.column(); id < logits.vocabulary) {
    const Destination to = t.To(id, logits.vocabulary - id);
    for (int row = t.first(); row < t.rows(); row += t.stride()) {
      if (!t.shared().greedy[row]) to.Store(t.OwnOutputs(row, t.column()), row);
    }
  }
  for (int i = t.thread(); i < t.rows() * (outputs / LogitSummary::kLogits); i += t.threads()) {
    const int row = i % t.rows();
    const int column = i / t.rows() * LogitSummary::kLogits;
    if (first_id + column >= logits.vocabulary) break;
    logits.SummariesOf(t.BatchRow(row))[(first_id + column) / LogitSummary::kLogits] =
        Summarize(first_id + column, logits.vocabulary,
                  [&](int offset) { return t.OwnOutputs(row, column + offset); });
  }
}

// The first half of a tile has gates, and the second has what they multiply.
template <int Rows>
__device__ __forceinline__ void GateEpilogue(const EpilogueThread<Rows>& t) {
  constexpr int kAtOnce = EpilogueThread<Rows>::kRowsAtOnce;
  const ModulateArguments& gate = t.arguments().fusion.gate;
  const DType dtype = t.arguments().product.out.dtype;
  const int half = t.arguments().tiling.outputs / 2;
  const int output = blockIdx.z * half + t.column();
  const Values gate_bias = t.Bias(output);
  const Values bias = t.Bias(gate.in.count + output);
  const Destination to = t.To(gate.out + output);
  AwaitPredecessor();
  t.ComputeRowScales();
  t.AwaitSums();
  if (output >= gate.in.count) return;
  for (int first = t.first(); first < t.rows(); first += kAtOnce * t.stride()) {
    Values gates[kAtOnce];
    Values x[kAtOnce];
    t.Outputs(first, t.column(), gate_bias, gates);
    t.Outputs(first, half + t.column(), bias, x);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * t.stride();
      if (row >= t.rows()) break;
      Round(dtype, gates[i]);
      Round(dtype, x[i]);
      const Values factors = Activate(gate.activation, gates[i]);
      Values gated = MakeStrip<kStrip>([&](int j) { return x[i][j] * factors[j]; });
      to.StoreRounded(gated, row);
    }
  }
}

// A team is a power of two of threads, and each of its warps writes one partial sum of squares.
template <int Rows>
__device__ __forceinline__ void ResidualEpilogue(const EpilogueThread<Rows>& t) {
  constexpr int kAtOnce = EpilogueThread<Rows>::kRowsAtOnce;
  const Arguments& arguments = t.arguments();
  const NormalizeArguments& norm = arguments.fusion.normalize;
  const int output = blockIdx.z * arguments.tiling.outputs + t.column();
  const bool exists = t.column() < arguments.tiling.outputs && output < norm.out.count;
  const int lanes = min(arguments.team_size, 32);
  const int tile_parts = arguments.team_size / lanes;
  const DeferredNorm deferred = {arguments.fusion.squares, arguments.tiling.tiles * tile_parts};
  float* const parts =
      deferred.SquaresOf(t.BatchRow(0)) + blockIdx.z * tile_parts + t.column() / (32 * kStrip);
  const int parts_pitch = deferred.SquaresOf(1) - deferred.SquaresOf(0);
  const bool normalizes = norm.weight != nullptr;
  const bool leads = normalizes && (t.thread() & (lanes - 1)) == 0;
  const Values bias = t.Bias(output);
  const Values weight = exists && normalizes ? LoadFloats(norm.weight + output) : Values{};
  const Destination to = t.To(norm.out.first + output);
  float* const residual = norm.residual + int64_t{t.BatchRow(0)} * norm.out.count + output;

  Values next[kAtOnce] = {};
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * t.stride();
      if (exists && row < t.rows()) next[i] = LoadFloats(residual + row * norm.out.count);
    }
  };
  AwaitPredecessor();
  load(t.first());
  t.ComputeRowScales();
  t.AwaitSums();

  // All lanes run the same number of iterations, because of the shuffles.
  for (int first = t.first(); __any_sync(~0U, first < t.rows()); first += kAtOnce * t.stride()) {
    Values x[kAtOnce];
    t.Outputs(first, exists ? t.column() : 0, bias, x);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      Round(DType::kBf16, x[i]);
      x[i] = MakeStrip<kStrip>(
          [&](int j) { return __fmaf_rn(norm.addend_scale, x[i][j], next[i][j]); });
    }
    load(first + kAtOnce * t.stride());
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * t.stride();
      float squares = 0;
      if (exists && row < t.rows()) {
        StoreFloats(x[i], residual + row * norm.out.count);
        Values weighted = MakeStrip<kStrip>([&](int j) { return x[i][j] * weight[j]; });
        if (normalizes) to.StoreRounded(weighted, row);
        for (const float value : x[i].values) squares = __fmaf_rn(value, value, squares);
      }
      static_assert(kWarpgroupOutputs / kStrip == 16, "the smallest team");
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        if (distance < 16 || lanes == 32) squares += __shfl_xor_sync(~0U, squares, distance);
      }
      if (leads && row < t.rows()) parts[row * parts_pitch] = squares;
    }
  }
}

}  // namespace rondo::cuda::decode_product
