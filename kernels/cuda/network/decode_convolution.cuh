// The decode GEMM's Epilogue::kConvolve: it stores its outputs, and runs a causal convolution over
// time on some of their columns. A window is a session's conv state: the inputs of its last
// taps - 1 tokens.
//
// Work. A team takes whole segments, and the batch must fit in one block of rows. Each session's
// window lies in another part of memory, and loading it is slow. So all the work on windows is done
// while the mainloop runs: it leaves each token a partial sum in shared memory, to which the GEMM's
// outputs are then added.
//
// Precision. A sum runs from the oldest tap to the newest, with the bits of convolve.cu.
#pragma once

#include "kernels/cuda/network/decode_epilogue_thread.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/operator_view.h"

namespace rondo::cuda::decode_product {

// Convolves one strip of columns. A convolution with fewer than kTaps taps has weights of zero for
// the oldest.
class StripConvolver {
 public:
  static constexpr int kTaps = ProductFusion::kMaxTaps;

  struct Window {
    Values rows[kTaps - 1];
  };

  // `partial_sums` has the strip's place in row 0, and rows lie `pitch` floats apart.
  __device__ StripConvolver(const ConvolveArguments& arguments, int column, float* partial_sums,
                            int pitch)
      : arguments_(arguments),
        column_(column - arguments.windows.in.first),
        missing_taps_(kTaps - 1 - arguments.windows.length),
        partial_sums_(partial_sums),
        pitch_(pitch) {
    if (!exists()) return;
    bias_ = LoadFloats(arguments.bias + column_);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap >= missing_taps_)
        weights_[tap] = LoadFloats(arguments.weight + Offset(tap - missing_taps_));
    }
  }

  // Whether the strip is among the convolved columns. Load, Start and Finish require it.
  __device__ bool exists() const { return column_ >= 0 && column_ < arguments_.windows.in.count; }
  __device__ int out() const { return arguments_.out + column_; }

  __device__ Window Load(const Segment& segment) const {
    Window window = {};
    if (segment.read_slot == kNoSlot) return window;
    const float* rows = StateIn(arguments_.windows.pool, segment.read_slot);
#pragma unroll
    for (int tap = 0; tap < kTaps - 1; ++tap) {
      if (tap >= missing_taps_)
        window.rows[tap] = LoadFloats(rows + Offset(segment.journal_length + tap - missing_taps_));
    }
    return window;
  }

  // Keeps the window's rows that outlast the segment, and sums the taps that fall on the window.
  __device__ void Start(const Segment& segment, Window window) const {
    if (segment.write_slot == kNoSlot) return;
#pragma unroll
    for (int tap = 0; tap < kTaps - 1; ++tap) Keep(segment, tap - missing_taps_, window.rows[tap]);
#pragma unroll 1
    for (int token = 0; token < segment.num_tokens; ++token) {
      Values sum = bias_;
#pragma unroll
      for (int tap = 0; tap < kTaps - 1; ++tap) {
        if (tap + token < kTaps - 1) AddTap(tap, window.rows[tap], sum);
      }
      StoreFloats(sum, PartialSum(segment, token));
      Slide({}, window);
    }
  }

  // Returns a token's result. `earlier` has the inputs of the segment's tokens before it, and
  // starts as zeros.
  __device__ Values Finish(const Segment& segment, int token, const Values& input,
                           Window& earlier) const {
    Values sum = ToQuad(*reinterpret_cast<const float4*>(PartialSum(segment, token)));
#pragma unroll
    for (int tap = 0; tap < kTaps - 1; ++tap) {
      if (tap + token >= kTaps - 1) AddTap(tap, earlier.rows[tap], sum);
    }
    AddTap(kTaps - 1, input, sum);
    Keep(segment, arguments_.windows.length + token, input);
    Slide(input, earlier);
    return arguments_.activation == Activation::kSilu ? Activate(Activation::kSilu, sum) : sum;
  }

 private:
  __device__ int Offset(int row) const { return row * arguments_.windows.in.count + column_; }

  __device__ float* PartialSum(const Segment& segment, int token) const {
    return partial_sums_ + (segment.first_token + token) * pitch_;
  }

  __device__ void AddTap(int tap, const Values& input, Values& sum) const {
    sum = MakeStrip<kStrip>([&](int i) { return __fmaf_rn(weights_[tap][i], input[i], sum[i]); });
  }

  __device__ void Slide(const Values& input, Window& window) const {
#pragma unroll
    for (int tap = 0; tap < kTaps - 1; ++tap) {
      if (tap >= missing_taps_) window.rows[tap] = tap < kTaps - 2 ? window.rows[tap + 1] : input;
    }
  }

  // Writes an input to the new window, unless it has slid out or is there already. `row` counts
  // from the oldest of the old window.
  __device__ void Keep(const Segment& segment, int row, const Values& input) const {
    if (row < segment.FirstWindowRow(arguments_.windows.length)) return;
    float* const rows = StateIn(arguments_.windows.pool, segment.write_slot);
    StoreFloats(input, rows + Offset(row + segment.WindowShift()));
  }

  const ConvolveArguments& arguments_;
  const int column_;
  const int missing_taps_;
  float* const partial_sums_;
  const int pitch_;
  Values weights_[kTaps] = {};
  Values bias_ = {};
};

template <int Rows>
__device__ __forceinline__ void ConvolveEpilogue(const EpilogueThread<Rows>& t) {
  const Arguments& arguments = t.arguments();
  const Columns out = arguments.product.out_columns;
  const Windows& windows = arguments.fusion.convolve.windows;
  const int output = t.Output();
  const int count = output < out.count ? windows.num_segments : 0;
  Segment* segments = t.shared().segments;
  if (t.thread() < windows.num_segments) segments[t.thread()] = windows.segments[t.thread()];
  const Values bias = t.Bias(output);
  const StripConvolver convolver(arguments.fusion.convolve, out.first + output,
                                 t.partial_sums() + t.column(), arguments.tiling.outputs);
  asm volatile("bar.sync 2, %0;" ::"r"(t.threads()) : "memory");

  // No earlier kernel of the batch touches these windows, so this need not wait for them. A thread
  // loads as many at once as its registers hold.
  constexpr int kAtOnce = Rows <= 8 ? 1 : Rows <= 32 ? 2 : 3;
  const int convolved = convolver.exists() ? count : 0;
  StripConvolver::Window loaded[kAtOnce] = {};
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = first + i * t.stride();
      if (index < convolved) loaded[i] = convolver.Load(segments[index]);
    }
  };
  const auto compute_scales = [&] {
    AwaitPredecessor();
    t.ComputeRowScales();
  };
  load(t.first());
  // One window leaves enough registers for the scales' loads to overlap its own.
  if constexpr (kAtOnce == 1) compute_scales();
#pragma unroll 1
  for (int first = t.first(); first < convolved; first += kAtOnce * t.stride()) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = first + i * t.stride();
      if (index < convolved) convolver.Start(segments[index], loaded[i]);
    }
    load(first + kAtOnce * t.stride());
  }
  if constexpr (kAtOnce > 1) compute_scales();
  t.AwaitSums();

  const Destination to_output = t.To(out.first + output);
  const Destination to_result = t.To(convolver.out());
#pragma unroll 1
  for (int index = t.first(); index < count; index += t.stride()) {
    const Segment segment = segments[index];
    if (segment.write_slot == kNoSlot) continue;
    StripConvolver::Window earlier = {};
#pragma unroll 1
    for (int token = 0; token < segment.num_tokens; ++token) {
      const int row = segment.first_token + token;
      Values x[1];
      t.Outputs(row, t.column(), bias, x);
      to_output.StoreRounded(x[0], row);
      if (!convolver.exists()) continue;
      Values result = convolver.Finish(segment, token, x[0], earlier);
      to_result.StoreRounded(result, row);
    }
  }
}

}  // namespace rondo::cuda::decode_product
