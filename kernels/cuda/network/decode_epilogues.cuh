// The epilogues of decode_product.cuh: what its finishing warps do with a cluster's sums.
//
// Work. A thread has a strip of a tile's outputs, and a team of threads has a whole row of the
// tile. The rows are dealt out to all the teams of the cluster. An epilogue first loads what it
// needs besides the sums, while the product is still running. What is left is bound by issuing
// instructions, so addresses are worked out beforehand too.
#pragma once

#include "cutlass/arch/barrier.h"
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/network/decode_plan.h"
#include "kernels/cuda/network/logit_summary.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/operator_view.h"
#include "kernels/transform_parts.h"

namespace rondo::cuda::decode_product {

using Values = Strip<kStrip>;

// Past the L1 cache, which may hold what an earlier kernel read there.
__device__ __forceinline__ Values LoadFloats(const float* from) {
  return ToQuad(__ldcg(reinterpret_cast<const float4*>(from)));
}

__device__ __forceinline__ void StoreFloats(const Values& x, float* to) {
  *reinterpret_cast<float4*>(to) = {x[0], x[1], x[2], x[3]};
}

// Rounds to a 16-bit dtype, in place, and returns the bits.
__device__ __forceinline__ uint2 Round(DType dtype, Values& x) {
  uint32_t words[2];
#pragma unroll
  for (int i = 0; i < kStrip; i += 2) {
    float2 rounded;
    if (dtype == DType::kBf16) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(x[i], x[i + 1]);
      words[i / 2] = reinterpret_cast<const uint32_t&>(pair);
      rounded = __bfloat1622float2(pair);
    } else {
      const __half2 pair = __floats2half2_rn(x[i], x[i + 1]);
      words[i / 2] = reinterpret_cast<const uint32_t&>(pair);
      rounded = __half22float2(pair);
    }
    x[i] = rounded.x;
    x[i + 1] = rounded.y;
  }
  return {words[0], words[1]};
}

// The cluster's barrier, for what threads have written to their own shared memory. The usual one
// also waits for a round trip to the L2 cache.
__device__ __forceinline__ void JoinCluster() {
  __syncwarp();
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed;\n"
      "barrier.cluster.wait;" ::
          : "memory");
}

// Where the multiplying warps hand their sums to the finishing warps. A product with one span has
// no cluster, and uses an mbarrier. racecheck follows neither a named barrier between warps that
// run different code, nor one lane that arrives for its warp.
class SumsBarrier {
 public:
  __device__ void Initialize() { barrier_.init(blockDim.x - kLoadingThreads); }

  __device__ void Arrive() {
    if (gridDim.x > 1) return JoinCluster();
    barrier_.arrive();
  }

  __device__ void ArriveAndWait() {
    Arrive();
    if (gridDim.x == 1) barrier_.wait(0);
  }

 private:
  cutlass::arch::ClusterBarrier barrier_;
};

// What a block of the cluster has at the place where this one has `own`.
__device__ __forceinline__ float4 LoadFromBlock(int block, const float4* own) {
  float4 x;
  asm volatile(
      "{ .reg .u32 address;\n"
      "mapa.shared::cluster.u32 address, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [address]; }"
      : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(own))), "r"(block));
  return x;
}

// Where a thread stores its strip of each row of a block.
class Destination {
 public:
  // Only `count` columns exist from `column` on.
  __device__ Destination(const Rows& out, int first_row, int column, int count = kStrip)
      : first_(out.At(first_row, column)),
        row_bytes_(out.stride * SizeOf(out.dtype)),
        dtype_(out.dtype),
        count_(count) {}

  // For a whole strip of a 16-bit dtype. It leaves `x` as it was stored.
  __device__ void StoreRounded(Values& x, int row) const {
    *reinterpret_cast<uint2*>(At(row)) = Round(dtype_, x);
  }

  __device__ void Store(Values x, int row) const {
    if (count_ >= kStrip) {
      return dtype_ == DType::kFp32 ? StoreFloats(x, reinterpret_cast<float*>(At(row)))
                                    : StoreRounded(x, row);
    }
#pragma unroll
    for (int i = 0; i < kStrip - 1; ++i) {
      if (i < count_) StoreFloat(dtype_, x[i], At(row), i);
    }
  }

 private:
  __device__ std::byte* At(int row) const { return first_ + int64_t{row} * row_bytes_; }

  std::byte* const first_;
  const int row_bytes_;
  const DType dtype_;
  const int count_;
};

// What the finishing warps keep in shared memory.
template <int Rows>
struct FinisherShared {
  SumsBarrier sums;
  float scales[Rows];
  bool greedy[Rows];
  Segment segments[ProductFusion::MostConvolvedSegments(Rows)];
};

// A finishing thread's place in the work, and its view of the cluster's sums.
template <int Rows>
class Finisher {
 public:
  static constexpr int kNever = 1 << 20;                             // A row past all.
  static constexpr int kRowsAtOnce = Rows == kBlockRows[0] ? 1 : 2;  // For loads in flight.

  __device__ Finisher(const Arguments& arguments, float* sums, FinisherShared<Rows>& shared,
                      int thread)
      : arguments_(arguments),
        sums_(sums),
        shared_(shared),
        thread_(thread),
        rows_(min(Rows, arguments.product.in.count - static_cast<int>(blockIdx.y) * Rows)),
        column_(thread % arguments.team * kStrip),
        stride_(threads() / arguments.team * gridDim.x),
        first_(thread / arguments.team * gridDim.x + blockIdx.x) {
    if (first_ >= stride_) first_ = kNever;  // The threads that are too few for a team.
  }

  __device__ const Arguments& arguments() const { return arguments_; }
  __device__ FinisherShared<Rows>& shared() const { return shared_; }
  __device__ int thread() const { return thread_; }
  __device__ int threads() const { return arguments_.finishing_threads; }
  __device__ int rows() const { return rows_; }      // Of the block.
  __device__ int column() const { return column_; }  // In the tile.

  // The thread takes the rows first(), first() + stride() and so on.
  __device__ int first() const { return first_; }
  __device__ int stride() const { return stride_; }

  // The first output of the thread's strip, or one past all if a patch gives it to another tile.
  __device__ int Output() const {
    const Columns patch = arguments_.patch;
    const int past = blockIdx.z - arguments_.tiling.tiles;
    const int output = column_ + (past < 0 ? blockIdx.z * arguments_.tiling.outputs
                                           : patch.first + past * kWarpgroupOutputs);
    const bool patched = static_cast<unsigned>(output - patch.first) < patch.count;
    const bool own = past < 0 ? !patched : patched && column_ < kWarpgroupOutputs;
    return own ? output : arguments_.product.out_columns.count + column_;
  }

  static __device__ int BatchRow(int row) { return blockIdx.y * Rows + row; }

  __device__ Values Bias(int output) const {
    const Product& product = arguments_.product;
    const DType dtype = product.out.dtype;
    return MakeStrip<kStrip>([&](int i) {
      const bool exists = product.bias != nullptr && output + i < product.out_columns.count;
      return exists ? ToFloat(dtype, LoadBits(dtype, product.bias, output + i)) : 0;
    });
  }

  __device__ Destination To(int column, int count = kStrip) const {
    return {arguments_.product.out, BatchRow(0), column, count};
  }

  // Finds each row's factor, with eight lanes to a row. It needs the kernel ahead to have ended.
  template <int LoadsAtOnce = DeferredNorm::kMaxParts / 32>
  __device__ void FindScales() const {
    constexpr int kLanes = 8;
    const DeferredNorm& norm = arguments_.fusion.input_norm;
    for (int first = 0; first < rows_; first += threads() / kLanes) {
      const int row = first + thread_ / kLanes;
      const int parts = row < rows_ ? norm.parts : 0;
      float sum = 0;
#pragma unroll LoadsAtOnce
      for (int i = 0; i < DeferredNorm::kMaxParts; i += kLanes * kStrip) {
        const int part = i + thread_ % kLanes * kStrip;
        const Values squares =
            part < parts ? LoadFloats(norm.SquaresOf(BatchRow(row)) + part) : Values{};
#pragma unroll
        for (int j = 0; j < kStrip; ++j) sum += part + j < parts ? squares[j] : 0;
      }
#pragma unroll
      for (int lanes = 1; lanes < kLanes; lanes *= 2) sum += __shfl_xor_sync(~0U, sum, lanes);
      const float factor = parts > 0 ? rsqrtf(__fdividef(sum, norm.columns) + norm.epsilon) : 1;
      if (row < rows_) shared_.scales[row] = factor * arguments_.product.scale;
    }
  }

  // Also makes the scales visible to all finishing threads.
  __device__ void AwaitSums() const { shared_.sums.ArriveAndWait(); }

  // The product's outputs at a column of the tile, for rows from `first` on, stride() apart. Rows
  // past the end repeat the last. The spans are added in order.
  template <int Count>
  __device__ void Outputs(int first, int column, const Values& bias, Values (&x)[Count]) const {
    const auto row = [&](int i) { return min(first + i * stride_, rows_ - 1); };
    if (gridDim.x == 1) {
#pragma unroll
      for (int i = 0; i < Count; ++i) x[i] = ToQuad(*SumsAt(row(i), column));
    } else {
      float4 spans[Count][ProductTiling::kMaxSpans] = {};
#pragma unroll
      for (int span = 0; span < ProductTiling::kMaxSpans; ++span) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          if (span < 2 || span < gridDim.x)
            spans[i][span] = LoadFromBlock(span, SumsAt(row(i), column));
        }
      }
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        x[i] = ToQuad(spans[i][0]);
#pragma unroll
        for (int span = 1; span < ProductTiling::kMaxSpans; ++span) {
          x[i] = MakeStrip<kStrip>([&](int j) { return x[i][j] + ToQuad(spans[i][span])[j]; });
        }
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float scale = shared_.scales[row(i)];
      x[i] = MakeStrip<kStrip>([&](int j) { return __fmaf_rn(x[i][j], scale, bias[j]); });
    }
  }

  // The same for one row of a product with one span and no bias.
  __device__ Values OwnOutputs(int row, int column) const {
    const Values sums = ToQuad(*SumsAt(row, column));
    return MakeStrip<kStrip>([&](int i) { return __fmul_rn(sums[i], shared_.scales[row]); });
  }

 private:
  __device__ const float4* SumsAt(int row, int column) const {
    return reinterpret_cast<const float4*>(sums_ + row * SumsPitch(arguments_.tiling.outputs) +
                                           column);
  }

  const Arguments& arguments_;
  float* const sums_;
  FinisherShared<Rows>& shared_;
  const int thread_;
  const int rows_;
  const int column_;
  const int stride_;
  int first_;
};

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
__device__ __forceinline__ void FinishByStoring(const Finisher<Rows>& f) {
  constexpr int kAtOnce = Finisher<Rows>::kRowsAtOnce;
  const Columns out = f.arguments().product.out_columns;
  const int output = f.Output();
  const Values bias = f.Bias(output);
  const Destination to = f.To(out.first + output, out.count - output);
  const StripActivation activation(f.arguments().fusion, out.first + output);
  AwaitPredecessor();
  f.FindScales();
  f.AwaitSums();
  if (output >= out.count) return;
  for (int first = f.first(); first < f.rows(); first += kAtOnce * f.stride()) {
    Values x[kAtOnce];
    f.Outputs(first, f.column(), bias, x);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * f.stride();
      if constexpr (Activates) {
        x[i] = activation.Apply(f.arguments().product.out.dtype, x[i]);
      }
      if (row < f.rows()) to.Store(x[i], row);
    }
  }
}

// A thread makes a whole summary, from the block's own sums: the inputs are not split.
template <int Rows>
__device__ __forceinline__ void FinishBySummarizing(const Finisher<Rows>& f) {
  const auto& [logits, predictions, rules, scratch] = f.arguments().fusion.predict;
  const int outputs = f.arguments().tiling.outputs;
  const int first_id = blockIdx.z * outputs;
  AwaitPredecessor();
  if (f.thread() < f.rows()) {
    f.shared().greedy[f.thread()] = predictions[f.BatchRow(f.thread())].greedy;
  }
  f.FindScales();
  f.AwaitSums();

  if (const int id = first_id + f.column(); id < logits.vocabulary) {
    const Destination to = f.To(id, logits.vocabulary - id);
    for (int row = f.first(); row < f.rows(); row += f.stride()) {
      if (!f.shared().greedy[row]) to.Store(f.OwnOutputs(row, f.column()), row);
    }
  }
  for (int i = f.thread(); i < f.rows() * (outputs / LogitSummary::kLogits); i += f.threads()) {
    const int row = i % f.rows();
    const int column = i / f.rows() * LogitSummary::kLogits;
    if (first_id + column >= logits.vocabulary) break;
    logits.SummariesOf(f.BatchRow(row))[(first_id + column) / LogitSummary::kLogits] =
        Summarize(first_id + column, logits.vocabulary,
                  [&](int offset) { return f.OwnOutputs(row, column + offset); });
  }
}

// The first half of a tile has gates, and the second has what they multiply.
template <int Rows>
__device__ __forceinline__ void FinishByGating(const Finisher<Rows>& f) {
  constexpr int kAtOnce = Finisher<Rows>::kRowsAtOnce;
  const ModulateArguments& gate = f.arguments().fusion.gate;
  const DType dtype = f.arguments().product.out.dtype;
  const int half = f.arguments().tiling.outputs / 2;
  const int output = blockIdx.z * half + f.column();
  const Values gate_bias = f.Bias(output);
  const Values bias = f.Bias(gate.in.count + output);
  const Destination to = f.To(gate.out + output);
  AwaitPredecessor();
  f.FindScales();
  f.AwaitSums();
  if (output >= gate.in.count) return;
  for (int first = f.first(); first < f.rows(); first += kAtOnce * f.stride()) {
    Values gates[kAtOnce];
    Values x[kAtOnce];
    f.Outputs(first, f.column(), gate_bias, gates);
    f.Outputs(first, half + f.column(), bias, x);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * f.stride();
      if (row >= f.rows()) break;
      Round(dtype, gates[i]);
      Round(dtype, x[i]);
      const Values factors = Activate(gate.activation, gates[i]);
      Values gated = MakeStrip<kStrip>([&](int j) { return x[i][j] * factors[j]; });
      to.StoreRounded(gated, row);
    }
  }
}

// A team is a power of two of threads, and each of its warps leaves one part of the squares.
template <int Rows>
__device__ __forceinline__ void FinishByAddingToResidual(const Finisher<Rows>& f) {
  constexpr int kAtOnce = Finisher<Rows>::kRowsAtOnce;
  const Arguments& arguments = f.arguments();
  const NormalizeArguments& norm = arguments.fusion.normalize;
  const int output = blockIdx.z * arguments.tiling.outputs + f.column();
  const bool exists = f.column() < arguments.tiling.outputs && output < norm.out.count;
  const int lanes = min(arguments.team, 32);
  const int tile_parts = arguments.team / lanes;
  const DeferredNorm deferred = {arguments.fusion.squares, arguments.tiling.tiles * tile_parts};
  float* const parts =
      deferred.SquaresOf(f.BatchRow(0)) + blockIdx.z * tile_parts + f.column() / (32 * kStrip);
  const int parts_pitch = deferred.SquaresOf(1) - deferred.SquaresOf(0);
  const bool normalizes = norm.weight != nullptr;
  const bool leads = normalizes && (f.thread() & (lanes - 1)) == 0;
  const Values bias = f.Bias(output);
  const Values weight = exists && normalizes ? LoadFloats(norm.weight + output) : Values{};
  const Destination to = f.To(norm.out.first + output);
  float* const residual = norm.residual + int64_t{f.BatchRow(0)} * norm.out.count + output;

  Values next[kAtOnce] = {};
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * f.stride();
      if (exists && row < f.rows()) next[i] = LoadFloats(residual + row * norm.out.count);
    }
  };
  AwaitPredecessor();
  load(f.first());
  f.FindScales();
  f.AwaitSums();

  // All lanes take the same number of turns, for the sake of the shuffles.
  for (int first = f.first(); __any_sync(~0U, first < f.rows()); first += kAtOnce * f.stride()) {
    Values x[kAtOnce];
    f.Outputs(first, exists ? f.column() : 0, bias, x);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      Round(DType::kBf16, x[i]);
      x[i] = MakeStrip<kStrip>(
          [&](int j) { return __fmaf_rn(norm.addend_scale, x[i][j], next[i][j]); });
    }
    load(first + kAtOnce * f.stride());
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * f.stride();
      float squares = 0;
      if (exists && row < f.rows()) {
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
      if (leads && row < f.rows()) parts[row * parts_pitch] = squares;
    }
  }
}

// One strip of a convolution, through one segment after another. It repeats the arithmetic of
// convolve.cu, where a convolution with fewer taps has weights of zero for the oldest.
class StripConvolver {
 public:
  static constexpr int kTaps = ProductFusion::kMaxTaps;

  struct Window {
    Values rows[kTaps - 1];
  };

  __device__ StripConvolver(const ConvolveArguments& arguments, int column)
      : arguments_(arguments),
        column_(column - arguments.windows.in.first),
        missing_(kTaps - 1 - arguments.windows.length) {
    if (!exists()) return;
    bias_ = LoadFloats(arguments.bias + column_);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap >= missing_) weights_[tap] = LoadFloats(arguments.weight + Offset(tap - missing_));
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
      const int row = segment.window_start + tap - missing_;
      if (tap >= missing_) window.rows[tap] = LoadFloats(rows + row * arguments_.windows.in.count);
    }
    return window;
  }

  // Brings a window from memory to the L2 cache.
  __device__ void Prefetch(const Segment& segment) const {
    if (!exists() || segment.read_slot == kNoSlot) return;
    const float* rows = StateIn(arguments_.windows.pool, segment.read_slot);
    for (int row = 0; row < arguments_.windows.length; ++row) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(rows + Offset(segment.window_start + row)));
    }
  }

  __device__ void Keep(const Segment& segment, int row, const Values& x) const {
    StoreFloats(x, StateIn(arguments_.windows.pool, segment.write_slot) + Offset(row));
  }

  __device__ void Keep(const Segment& segment, const Window& window) const {
#pragma unroll
    for (int tap = 0; tap < kTaps - 1; ++tap) {
      if (tap >= missing_) Keep(segment, tap - missing_, window.rows[tap]);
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
      if (tap >= missing_) window.rows[tap] = tap < kTaps - 2 ? window.rows[tap + 1] : input;
    }
    return arguments_.activation == Activation::kSilu ? Activate(Activation::kSilu, sums) : sums;
  }

 private:
  __device__ int Offset(int row) const { return row * arguments_.windows.in.count + column_; }

  const ConvolveArguments& arguments_;
  const int column_;
  const int missing_;
  Values weights_[kTaps] = {};
  Values bias_ = {};
};

// Here a team takes segments, not rows. All of them lie in the one block of rows.
template <int Rows>
__device__ __forceinline__ void FinishByConvolving(const Finisher<Rows>& f) {
  const Windows& windows = f.arguments().fusion.convolve.windows;
  const Columns out = f.arguments().product.out_columns;
  const int output = f.Output();
  const int count = output < out.count ? windows.num_segments : 0;
  Segment* segments = f.shared().segments;
  if (f.thread() < windows.num_segments) segments[f.thread()] = windows.segments[f.thread()];
  const Values bias = f.Bias(output);
  const StripConvolver convolver(f.arguments().fusion.convolve, out.first + output);
  asm volatile("bar.sync 2, %0;" ::"r"(f.threads()) : "memory");

  // Windows, unlike rows, are ready before the kernel ahead has ended.
  const auto load = [&](int index) {
    return index < count ? convolver.Load(segments[index]) : StripConvolver::Window{};
  };
  const int first = f.first();
  StripConvolver::Window next = load(first);
  for (int index = first + f.stride(); index < count; index += f.stride()) {
    convolver.Prefetch(segments[index]);
  }
  AwaitPredecessor();
  f.template FindScales<2>();  // There are no registers for more.
  f.AwaitSums();

  for (int index = first; index < count; index += f.stride()) {
    const Segment& segment = segments[index];
    StripConvolver::Window window = next;
    next = load(index + f.stride());
    if (segment.write_slot == kNoSlot) continue;
    if (convolver.exists() && segment.draft) convolver.Keep(segment, window);
    for (int token = 0; token < segment.num_tokens; ++token) {
      const int row = segment.first_token + token;
      Values x[1];
      f.Outputs(row, f.column(), bias, x);
      f.To(out.first + output).StoreRounded(x[0], row);
      if (!convolver.exists()) continue;
      Values result = convolver.Step(x[0], window);
      f.To(convolver.out()).StoreRounded(result, row);
      if (segment.draft) convolver.Keep(segment, windows.length + token, x[0]);
    }
    if (convolver.exists() && !segment.draft) convolver.Keep(segment, window);
  }
}

}  // namespace rondo::cuda::decode_product
