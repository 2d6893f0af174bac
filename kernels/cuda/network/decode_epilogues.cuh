// The epilogues of the decode GEMM (decode_product.cuh), one for each value of Epilogue. Each takes
// y = scale * sum + bias from an EpilogueThread, and computes
//
//   kStore          out = y, or f(y) in the columns of a Pointwise activation
//   kSummarize      a LogitSummary of each 64 logits, and out = y unless the row is greedy
//   kGate           out = f(y in the gate half) * y in the value half
//   kAddToResidual  residual += addend_scale * y. For a DeferredNorm, also out = weight * residual
//                   and partial sums of residual²
//   kConvolve       out = y, and a causal convolution over time of some of its columns
//
// Each epilogue first loads whatever it needs besides the sums, while the mainloop is still
// running. The work that remains is bound by instruction issue, so addresses are computed
// beforehand too.
#pragma once

#include "kernels/cuda/network/decode_epilogue_thread.cuh"
#include "kernels/cuda/network/logit_summary.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/operator_view.h"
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

// Convolves one strip of columns, with the same arithmetic as convolve.cu. A window is a session's
// conv state: the inputs of its last taps - 1 tokens. A convolution with fewer than kTaps taps has
// weights of zero for the oldest.
class StripConvolver {
 public:
  static constexpr int kTaps = ProductFusion::kMaxTaps;

  struct Window {
    Values rows[kTaps - 1];
  };

  __device__ StripConvolver(const ConvolveArguments& arguments, int column)
      : arguments_(arguments),
        column_(column - arguments.windows.in.first),
        missing_taps_(kTaps - 1 - arguments.windows.length) {
    if (!exists()) return;
    bias_ = LoadFloats(arguments.bias + column_);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap >= missing_taps_)
        weights_[tap] = LoadFloats(arguments.weight + Offset(tap - missing_taps_));
    }
  }

  // Whether the strip is among the convolved columns.
  __device__ bool exists() const { return column_ >= 0 && column_ < arguments_.windows.in.count; }
  __device__ int out() const { return arguments_.out + column_; }

  __device__ Window Load(const Segment& segment) const {
    Window window = {};
    if (!exists() || segment.read_slot == kNoSlot) return window;
    const float* rows = StateIn(arguments_.windows.pool, segment.read_slot) + Offset(0);
#pragma unroll
    for (int tap = 0; tap < kTaps - 1; ++tap) {
      const int row = segment.window_start + tap - missing_taps_;
      if (tap >= missing_taps_)
        window.rows[tap] = LoadFloats(rows + row * arguments_.windows.in.count);
    }
    return window;
  }

  // Brings a window from memory to the L2 cache.
  __device__ void Prefetch(const Segment& segment) const {
    if (!exists() || segment.read_slot == kNoSlot) return;
    const float* rows = StateIn(arguments_.windows.pool, segment.read_slot);
    for (int row = 0; row < arguments_.windows.length; ++row) {
      PrefetchToL2(rows + Offset(segment.window_start + row));
    }
  }

  __device__ void Save(const Segment& segment, int row, const Values& x) const {
    StoreFloats(x, StateIn(arguments_.windows.pool, segment.write_slot) + Offset(row));
  }

  __device__ void Save(const Segment& segment, const Window& window) const {
#pragma unroll
    for (int tap = 0; tap < kTaps - 1; ++tap) {
      if (tap >= missing_taps_) Save(segment, tap - missing_taps_, window.rows[tap]);
    }
  }

  // Returns a token's result, and moves the window past it.
  __device__ Values Step(const Values& input, Window& window) const {
    const Values sums = MakeStrip<kStrip>([&](int i) {
      float sum = bias_[i];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        sum = __fmaf_rn(weights_[tap][i], tap < kTaps - 1 ? window.rows[tap][i] : input[i], sum);
      }
      return sum;
    });
#pragma unroll
    for (int tap = 0; tap < kTaps - 1; ++tap) {
      if (tap >= missing_taps_) window.rows[tap] = tap < kTaps - 2 ? window.rows[tap + 1] : input;
    }
    return arguments_.activation == Activation::kSilu ? Activate(Activation::kSilu, sums) : sums;
  }

 private:
  __device__ int Offset(int row) const { return row * arguments_.windows.in.count + column_; }

  const ConvolveArguments& arguments_;
  const int column_;
  const int missing_taps_;
  Values weights_[kTaps] = {};
  Values bias_ = {};
};

// Here a team takes whole segments, because a token needs the ones before it. The batch must fit in
// one block of rows.
template <int Rows>
__device__ __forceinline__ void ConvolveEpilogue(const EpilogueThread<Rows>& t) {
  const Windows& windows = t.arguments().fusion.convolve.windows;
  const Columns out = t.arguments().product.out_columns;
  const int output = t.Output();
  const int count = output < out.count ? windows.num_segments : 0;
  Segment* segments = t.shared().segments;
  if (t.thread() < windows.num_segments) segments[t.thread()] = windows.segments[t.thread()];
  const Values bias = t.Bias(output);
  const StripConvolver convolver(t.arguments().fusion.convolve, out.first + output);
  asm volatile("bar.sync 2, %0;" ::"r"(t.threads()) : "memory");

  // No earlier kernel of the batch writes these windows, so they can be loaded before the wait.
  const auto load = [&](int index) {
    return index < count ? convolver.Load(segments[index]) : StripConvolver::Window{};
  };
  const int first = t.first();
  StripConvolver::Window next = load(first);
  for (int index = first + t.stride(); index < count; index += t.stride()) {
    convolver.Prefetch(segments[index]);
  }
  AwaitPredecessor();
  t.template ComputeRowScales<2>();  // There are no registers for more.
  t.AwaitSums();

  for (int index = first; index < count; index += t.stride()) {
    const Segment& segment = segments[index];
    StripConvolver::Window window = next;
    next = load(index + t.stride());
    if (segment.write_slot == kNoSlot) continue;
    if (convolver.exists() && segment.draft) convolver.Save(segment, window);
    for (int token = 0; token < segment.num_tokens; ++token) {
      const int row = segment.first_token + token;
      Values x[1];
      t.Outputs(row, t.column(), bias, x);
      t.To(out.first + output).StoreRounded(x[0], row);
      if (!convolver.exists()) continue;
      Values result = convolver.Step(x[0], window);
      t.To(convolver.out()).StoreRounded(result, row);
      if (segment.draft) convolver.Save(segment, windows.length + token, x[0]);
    }
    if (convolver.exists() && !segment.draft) convolver.Save(segment, window);
  }
}

}  // namespace rondo::cuda::decode_product
