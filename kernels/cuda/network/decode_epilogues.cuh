// The epilogues of decode_product.cuh: what its finishing warps do with a cluster's sums.
//
// Work. A thread has a strip of a tile's outputs, and a team of threads has a whole row of the
// tile. The rows are dealt out to all the teams of the cluster. An epilogue first loads what it
// needs besides the sums, while the product is still running.
#pragma once

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/network/decode_plan.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/operator_view.h"

namespace rondo::cuda::decode_product {

using Values = Strip<kStrip>;

__device__ __forceinline__ Values Spread(float4 quad) { return {quad.x, quad.y, quad.z, quad.w}; }

// Past the L1 cache, which may hold what an earlier kernel read there.
__device__ __forceinline__ Values LoadFloats(const float* from) {
  return Spread(__ldcg(reinterpret_cast<const float4*>(from)));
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

// What the finishing warps keep in shared memory.
template <int Rows>
struct FinisherShared {
  float scales[Rows];
  Segment segments[ProductFusion::kMaxConvolvedSegments];
};

// A finishing thread's place in the work, and its view of the cluster's sums.
template <int Rows>
class Finisher {
 public:
  static constexpr int kThreads = FinishingThreads(Rows);
  static constexpr int kNever = 1 << 20;                             // A row past all.
  static constexpr int kRowsAtOnce = Rows == kBlockRows[0] ? 1 : 4;  // For loads in flight.

  __device__ Finisher(const Arguments& arguments, float* sums, FinisherShared<Rows>& shared,
                      int thread)
      : arguments_(arguments),
        sums_(sums),
        shared_(shared),
        thread_(thread),
        rows_(min(Rows, arguments.product.in.count - static_cast<int>(blockIdx.y) * Rows)),
        column_(thread % arguments.team * kStrip),
        stride_(kThreads / arguments.team * gridDim.x),
        first_(thread / arguments.team * gridDim.x + blockIdx.x) {
    if (first_ >= stride_) first_ = kNever;  // The threads that are too few for a team.
  }

  __device__ const Arguments& arguments() const { return arguments_; }
  __device__ FinisherShared<Rows>& shared() const { return shared_; }
  __device__ int thread() const { return thread_; }
  __device__ int rows() const { return rows_; }      // Of the block.
  __device__ int column() const { return column_; }  // In the tile.

  // The thread takes the rows first(), first() + stride() and so on.
  __device__ int first() const { return first_; }
  __device__ int stride() const { return stride_; }

  static __device__ int BatchRow(int row) { return blockIdx.y * Rows + row; }

  __device__ Values Bias(int output) const {
    const Product& product = arguments_.product;
    const DType dtype = product.out.dtype;
    return MakeStrip<kStrip>([&](int i) {
      const bool exists = product.bias != nullptr && output + i < product.out_columns.count;
      return exists ? ToFloat(dtype, LoadBits(dtype, product.bias, output + i)) : 0;
    });
  }

  // Stores the first `count` of a strip, and leaves it as it was stored.
  __device__ void Store(Values& x, int row, int column, int count = kStrip) const {
    const rondo::cuda::Rows& out = arguments_.product.out;
    std::byte* to = out.At(BatchRow(row), column);
    if (count < kStrip) {
#pragma unroll
      for (int i = 0; i < kStrip; ++i) {
        if (i < count) StoreFloat(out.dtype, x[i], to, i);
      }
    } else if (out.dtype == DType::kFp32) {
      StoreFloats(x, reinterpret_cast<float*>(to));
    } else {
      *reinterpret_cast<uint2*>(to) = Round(out.dtype, x);
    }
  }

  // Finds each row's factor, with eight lanes to a row. It needs the kernel ahead to have ended.
  template <int LoadsAtOnce = DeferredNorm::kMaxParts / 32>
  __device__ void FindScales() const {
    constexpr int kLanes = 8;
    const DeferredNorm& norm = arguments_.fusion.input_norm;
    for (int first = 0; first < rows_; first += kThreads / kLanes) {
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

  // Waits until every block of the cluster has left its sums. Every finishing thread calls it once.
  static __device__ void AwaitSums() { JoinCluster(); }

  // The product's outputs at a column of the tile, for rows from `first` on, stride() apart. The
  // spans are added in order.
  template <int Count, int SpansAtOnce = 4 / Count>
  __device__ void Outputs(int first, int column, const Values& bias, Values (&x)[Count]) const {
    const int pitch = SumsPitch(arguments_.tiling.outputs);
#pragma unroll
    for (Values& sum : x) sum = {};
#pragma unroll 1
    for (int first_span = 0; first_span < gridDim.x; first_span += SpansAtOnce) {
      float4 loaded[SpansAtOnce][Count] = {};
#pragma unroll
      for (int s = 0; s < SpansAtOnce; ++s) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          const int row = first + i * stride_;
          if (row < rows_ && first_span + s < gridDim.x) {
            loaded[s][i] = LoadSums(first_span + s, row * pitch + column);
          }
        }
      }
#pragma unroll
      for (int s = 0; s < SpansAtOnce; ++s) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          x[i] = MakeStrip<kStrip>([&](int j) { return x[i][j] + Spread(loaded[s][i])[j]; });
        }
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float scale = shared_.scales[min(first + i * stride_, rows_ - 1)];
      x[i] = MakeStrip<kStrip>([&](int j) { return __fmaf_rn(x[i][j], scale, bias[j]); });
    }
  }

 private:
  __device__ float4 LoadSums(int span, int index) const {
    if (gridDim.x == 1) return *reinterpret_cast<const float4*>(sums_ + index);
    return *static_cast<const float4*>(__cluster_map_shared_rank(sums_ + index, span));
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

template <int Rows>
__device__ __forceinline__ void FinishByStoring(const Finisher<Rows>& f) {
  constexpr int kAtOnce = Finisher<Rows>::kRowsAtOnce;
  const Columns out = f.arguments().product.out_columns;
  const int output = blockIdx.z * f.arguments().tiling.outputs + f.column();
  const Values bias = f.Bias(output);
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
      if (row < f.rows()) f.Store(x[i], row, out.first + output, out.count - output);
    }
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
      f.Store(gated, row, gate.out + output);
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
  const int part = blockIdx.z * tile_parts + f.column() / kStrip / lanes;
  const Values bias = f.Bias(output);
  const Values weight = exists ? LoadFloats(norm.weight + output) : Values{};

  const auto residual_of = [&](int row) {
    return norm.residual + int64_t{f.BatchRow(row)} * norm.out.count + output;
  };
  Values before[kAtOnce] = {};
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * f.stride();
      if (exists && row < f.rows()) before[i] = LoadFloats(residual_of(row));
    }
  };
  AwaitPredecessor();
  load(f.first());
  f.FindScales();
  f.AwaitSums();

  // All lanes take the same number of turns, for the sake of the shuffles.
  for (int skipped = 0; skipped < f.rows(); skipped += kAtOnce * f.stride()) {
    const int first = skipped + f.first();
    if (skipped > 0) load(first);
    Values x[kAtOnce];
    f.Outputs(exists ? first : f.kNever, f.column(), bias, x);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * f.stride();
      float squares = 0;
      if (exists && row < f.rows()) {
        Round(DType::kBf16, x[i]);
        const Values sum = MakeStrip<kStrip>(
            [&](int j) { return __fmaf_rn(norm.addend_scale, x[i][j], before[i][j]); });
        StoreFloats(sum, residual_of(row));
        Values weighted = MakeStrip<kStrip>([&](int j) { return sum[j] * weight[j]; });
        f.Store(weighted, row, norm.out.first + output);
        for (const float value : sum.values) squares = __fmaf_rn(value, value, squares);
      }
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        if (distance < lanes) squares += __shfl_xor_sync(~0U, squares, distance);
      }
      if (row < f.rows() && f.thread() % lanes == 0) {
        deferred.SquaresOf(f.BatchRow(row))[part] = squares;
      }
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
  const int output = blockIdx.z * f.arguments().tiling.outputs + f.column();
  const int count = output < out.count ? windows.num_segments : 0;
  Segment* segments = f.shared().segments;
  if (f.thread() < windows.num_segments) segments[f.thread()] = windows.segments[f.thread()];
  const Values bias = f.Bias(output);
  const StripConvolver convolver(f.arguments().fusion.convolve, out.first + output);
  asm volatile("bar.sync 2, %0;" ::"n"(Finisher<Rows>::kThreads) : "memory");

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
      f.template Outputs<1, 2>(row, f.column(), bias, x);
      f.Store(x[0], row, out.first + output);
      if (!convolver.exists()) continue;
      Values result = convolver.Step(x[0], window);
      f.Store(result, row, convolver.out());
      if (segment.draft) convolver.Keep(segment, windows.length + token, x[0]);
    }
    if (convolver.exists() && !segment.draft) convolver.Keep(segment, window);
  }
}

}  // namespace rondo::cuda::decode_product
