// The causal depthwise convolution (conv1d) with its bias and activation. For token t and column c,
//
//   out[t, c] = f(bias[c] + Σⱼ weight[j, c] * in[t - (taps - 1) + j, c])
//
// Inputs before a segment's first token come from its session's window (conv state), which the
// kernel also advances. SlideWindows only advances windows.
//
// Work. A thread takes one strip of columns through a tile of one segment's tokens. Only the thread
// of the first tile touches the window, so the window can be updated in place. Tiles go from the
// last to the first, because the previous GEMM has left its last rows in the L2 cache.
//
// Precision. fp32, summed from the oldest tap to the newest, however the tokens are cut.
#include <algorithm>

#include "kernels/cuda/network/launch.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/operator_view.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 96;
constexpr int kShortestTile = 4;
constexpr int kLongestTile = 32;
constexpr int kLoadsAhead = 8;
constexpr int kMaxVectorTaps = 4;
static_assert(kChunkTokens % kLongestTile == 0 && kMaxDecodeTokens >= kMaxTaps);

// One strip of a segment's inputs over time. Token -1 is the last of the window.
template <typename F>
class StripInputs {
 public:
  __device__ explicit StripInputs(const Windows& windows)
      : windows_(windows),
        segment_(windows.segments[gridDim.z - 1 - blockIdx.z]),
        column_((blockIdx.x * kThreads + threadIdx.x) * F::kWidth) {}

  __device__ bool exists() const {
    return column_ < windows_.in.count && segment_.write_slot != kNoSlot;
  }
  __device__ int column() const { return column_; }
  __device__ const Segment& segment() const { return segment_; }

  __device__ std::byte* Address(int token, int first_column) const {
    return windows_.rows.At(segment_.first_token + token, first_column + column_);
  }

  __device__ F::Values At(int token) const {
    if (token >= 0) return F::Load(Address(token, windows_.in.first));
    if (token < -windows_.length || segment_.read_slot == kNoSlot) return {};
    return F::Fp32::Load(
        Row(segment_.read_slot, segment_.journal_length + windows_.length + token));
  }

  __device__ void Save(int row, const F::Values& values) const {
    F::Fp32::Store(values, Row(segment_.write_slot, row));
  }

  // Writes the new window, in the layout that Segment describes. In place, a row only ever moves to
  // a lower index, so the rows are copied in ascending order.
  __device__ void Slide() const {
    const int length = windows_.length;
    for (int row = segment_.FirstWindowRow(length); row < length + segment_.num_tokens; ++row) {
      Save(row + segment_.WindowShift(), At(row - length));
    }
  }

  // The slot that is to get the window as it stands after so many tokens, or kNoSlot.
  __device__ Slot CheckpointAfter(Checkpoints checkpoints, int tokens) const {
    if (tokens % kChunkTokens != 0 || tokens > segment_.num_tokens) return kNoSlot;
    return checkpoints.At(segment_.first_token + tokens);
  }

  __device__ void Save(Slot checkpoint, int row, const F::Values& values) const {
    F::Fp32::Store(values, Row(checkpoint, row));
  }

 private:
  __device__ float* Row(Slot slot, int row) const {
    return StateIn(windows_.pool, slot) + row * windows_.in.count + column_;
  }

  const Windows& windows_;
  const Segment segment_;
  const int column_;
};

template <typename F>
__global__ void __launch_bounds__(kThreads)
    SlideWindows(const __grid_constant__ Windows windows, const Checkpoints checkpoints) {
  AdmitSuccessor();
  const StripInputs<F> strip(windows);
  AwaitPredecessor();
  if (!strip.exists()) return;
  if (blockIdx.y == 0) return strip.Slide();
  const int tokens = blockIdx.y * kChunkTokens;
  const Slot checkpoint = strip.CheckpointAfter(checkpoints, tokens);
  for (int row = 0; checkpoint != kNoSlot && row < windows.length; ++row) {
    strip.Save(checkpoint, row, strip.At(tokens - windows.length + row));
  }
}

// A convolution with fewer than `Taps` taps has weights of zero for the oldest.
template <typename F, int Taps>
__global__ void __launch_bounds__(kThreads)
    ConvolveTiles(const __grid_constant__ ConvolveArguments arguments,
                  const Checkpoints checkpoints, const int tile_tokens) {
  using Values = F::Values;
  AdmitSuccessor();
  const Windows& windows = arguments.windows;
  const StripInputs<F> strip(windows);
  const int tokens = strip.segment().num_tokens;
  const int first = (gridDim.y - 1 - blockIdx.y) * tile_tokens;
  const int end = min(first + tile_tokens, tokens);
  const int missing = Taps - 1 - windows.length;
  if (!strip.exists() || (first > 0 && first >= tokens)) return AwaitPredecessor();

  Values weights[Taps] = {};
#pragma unroll
  for (int tap = 0; tap < Taps; ++tap) {
    if (tap < missing) continue;
    weights[tap] =
        F::Fp32::Load(arguments.weight + (tap - missing) * windows.in.count + strip.column());
  }
  const Values bias = F::Fp32::Load(arguments.bias + strip.column());
  const Slot checkpoint = strip.CheckpointAfter(checkpoints, first + tile_tokens);
  Values past[Taps - 1] = {};
  const auto load_past = [&](int token) {
#pragma unroll
    for (int tap = 0; tap < Taps - 1; ++tap) {
      if (tap >= missing) past[tap] = strip.At(token - (Taps - 1) + tap);
    }
  };
  // No earlier kernel of the batch writes the window, so the first tile loads it before the wait.
  if (first == 0) load_past(0);
  AwaitPredecessor();

  const bool silu = arguments.activation == Activation::kSilu;
  const int64_t row_bytes = windows.rows.stride * sizeof(typename F::Element);
  const std::byte* from = strip.Address(first, windows.in.first);
  std::byte* to = strip.Address(first, arguments.out);
  typename F::Bits inputs[kLoadsAhead] = {};
#pragma unroll
  for (int t = 0; t < kLoadsAhead; ++t, from += row_bytes) {
    if (first + t < end) inputs[t] = F::Fetch(from);
  }
  if (first > 0) {
    load_past(first);
  } else if (end < tokens) {
    for (int token = tokens - windows.length; token < tokens; ++token)
      PrefetchToL1(strip.Address(token, windows.in.first));
  }
  for (int group = first; group < end; group += kLoadsAhead) {
#pragma unroll
    for (int t = 0; t < kLoadsAhead; ++t, from += row_bytes, to += row_bytes) {
      if (group + t >= end) break;
      const Values input = F::Widen(inputs[t]);
      if (group + t + kLoadsAhead < end) inputs[t] = F::Fetch(from);
      const Values sums = MakeStrip<F::kWidth>([&](int i) {
        float sum = bias[i];
#pragma unroll
        for (int tap = 0; tap < Taps; ++tap) {
          sum = __fmaf_rn(weights[tap][i], tap < Taps - 1 ? past[tap][i] : input[i], sum);
        }
        return sum;
      });
      F::Store(silu ? Activate(Activation::kSilu, sums) : sums, to);
#pragma unroll
      for (int tap = 0; tap < Taps - 1; ++tap) {
        if (tap >= missing) past[tap] = tap < Taps - 2 ? past[tap + 1] : input;
      }
    }
  }

#pragma unroll
  for (int tap = 0; tap < Taps - 1; ++tap) {
    if (checkpoint != kNoSlot && tap >= missing) strip.Save(checkpoint, tap - missing, past[tap]);
  }
  if (first > 0) return;
  if (strip.segment().persist != Persist::kState) return strip.Slide();
  // In a segment of one tile, the registers already hold the new window.
  if (end < tokens) load_past(tokens);
#pragma unroll
  for (int tap = 0; tap < Taps - 1; ++tap) {
    if (tap >= missing) strip.Save(tap - missing, past[tap]);
  }
}

// Short tiles spread a small batch over the GPU, and long ones load fewer inputs twice. On an H100
// the best length is about the square root of an eighth of the batch's rows. But a tile is at least
// as long as the window, so that only the first reads that, and a decode is one tile.
int TileTokens(const Windows& windows) {
  const bool is_decode = windows.longest_segment <= kMaxDecodeTokens;
  int tokens = is_decode || windows.length > kShortestTile ? kMaxDecodeTokens : kShortestTile;
  while (tokens < kLongestTile && 8 * tokens * tokens < windows.rows.count) tokens *= 2;
  return tokens;
}

LaunchShape ShapeOf(const Windows& windows, int width, int tiles, Queue queue) {
  return {.grid = dim3(CeilDiv(windows.in.count, width * kThreads), tiles, windows.num_segments),
          .block = kThreads,
          .stream = queue.stream,
          .overlaps = queue.overlaps};
}

}  // namespace

cudaError_t LaunchSlide(const Windows& windows, Checkpoints checkpoints, Queue queue) {
  const int chunks = checkpoints.table != nullptr ? windows.longest_segment / kChunkTokens : 0;
  return WithFormat(windows.rows.dtype, windows.in.count, [&]<typename F>(F /*format*/) {
    return LaunchKernel(SlideWindows<F>, ShapeOf(windows, F::kWidth, 1 + chunks, queue), windows,
                        checkpoints);
  });
}

cudaError_t LaunchConvolve(const ConvolveArguments& arguments, Checkpoints checkpoints,
                           Queue queue) {
  const Windows& windows = arguments.windows;
  const int tile_tokens = TileTokens(windows);
  const int tiles = std::max(CeilDiv(windows.longest_segment, tile_tokens), 1);
  // Convolutions with more taps are rare, and lack the registers for vector loads.
  const int multiple = windows.length < kMaxVectorTaps ? windows.in.count : 1;
  return WithFormat(windows.rows.dtype, multiple, [&]<typename F>(F /*format*/) {
    return LaunchKernel(ConvolveTiles < F, F::kWidth == 1 ? kMaxTaps : kMaxVectorTaps >,
                        ShapeOf(windows, F::kWidth, tiles, queue), arguments, checkpoints,
                        tile_tokens);
  });
}

}  // namespace rondo::cuda
