// The first launch of attention: normalises queries and keys, applies RoPE, and writes each token's
// key and value to its page.
//
// Work. A thread has a strip of 8 channels of one query, key or value head of one row. A head takes
// a power of two of lanes, so it lies within a warp.
//
// Precision. All is fp32, rounded once as it is written. Tokens that share a tile multiply each
// other's values by zero, so a value that is not finite would spoil earlier tokens. It is stored as
// zero, under a key of NaN that spoils only the tokens that see it.
#include <bit>
#include <numbers>

#include "kernels/cuda/attention/arguments.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda::attention {
namespace {

constexpr int kAppendThreads = 256;
constexpr int kStrip = kColumnAlignment;

// An angle can be a million radians. fp64 removes the whole turns with no error that fp32 can show.
__device__ float2 CosineAndSine(float angle) {
  const double turns = angle * (std::numbers::inv_pi / 2);
  float2 result;
  sincospif(static_cast<float>(2 * (turns - rint(turns))), &result.y, &result.x);
  return result;
}

template <typename Element>
__global__ void __launch_bounds__(kAppendThreads)
    Append(const __grid_constant__ Arguments arguments, int decode_rows, int log_head_lanes) {
  using Io = Format<Element, kStrip>;
  __shared__ float2 rotations[kMaxAttentionDim / 2];
  __shared__ float exchange[kStrip][kAppendThreads];  // For RoPE, and for a key to see its value.

  const AttentionLayer& layer = arguments.layer;
  const auto& [query_heads, key_heads, dim, scale, window, latent_dim] = layer.spec;
  const int row = blockIdx.x;
  AdmitSuccessor();
  const TokenPlace place = arguments.places[row];
  if (place.pages == nullptr) return AwaitPredecessor();
  // A sliding window's page table is offset to leave out early pages, so two sessions may have the
  // same `pages`. But they cannot also have consecutive positions.
  const auto continues = [&](const TokenPlace& next) {
    return next.pages == place.pages && next.position == place.position + 1;
  };
  const bool ends_prefill = row >= decode_rows && (row + 1 == arguments.rows.count ||
                                                   !continues(arguments.places[row + 1]));

  const int thread = blockIdx.y * kAppendThreads + threadIdx.x;
  const int head_lanes = 1 << log_head_lanes;
  // Each key head is followed by its value head, in the same block. The query heads come last.
  const int head = thread >> log_head_lanes;
  const int lane = thread & (head_lanes - 1);
  const int channel = lane * kStrip;
  const bool active = channel < dim && head < query_heads + 2 * key_heads;
  const bool is_query = head >= 2 * key_heads;
  const bool is_value = !is_query && head % 2 == 1;
  const int index = is_query ? head - 2 * key_heads : head / 2;
  const int column = is_query ? layer.query : is_value ? layer.value : layer.key;
  Element* from = arguments.Head<Element>(row, column, index);
  Element* to = is_query
                    ? from
                    : arguments.Cached<Element>(place.pages, is_value ? Half::kValues : Half::kKeys,
                                                index, place.position);

  const float* norm = is_query ? layer.query_norm : layer.key_norm;
  const bool normalises = active && !is_value && norm != nullptr;
  Strip<kStrip> weights = {};
  if (normalises) weights = MakeStrip<kStrip>([&](int i) { return norm[channel + i]; });
  const int pairs = layer.num_frequencies;
  if (threadIdx.x < pairs) {
    const float2 rotation = CosineAndSine(place.position * layer.frequencies[threadIdx.x]);
    rotations[threadIdx.x] = {rotation.x * layer.rotary_scale, rotation.y * layer.rotary_scale};
  }
  AwaitPredecessor();

  Strip<kStrip> x = {};
  if (active) x = Io::Load(from + channel);
  float squares = 0;
  for (const float value : x.values) squares += value * value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < head_lanes) squares += __shfl_xor_sync(~0U, squares, distance);
  }
  if (normalises) {
    const float inverse_rms = rsqrtf(__fdividef(squares, dim) + layer.epsilon);
    x = MakeStrip<kStrip>([&](int i) { return x[i] * inverse_rms * weights[i]; });
  }

#pragma unroll
  for (int i = 0; i < kStrip; ++i) exchange[i][threadIdx.x] = x[i];
  __syncthreads();
  if (!active) return;
  if (!is_value && channel < 2 * pairs) {
    x = MakeStrip<kStrip>([&](int i) {
      const int own = min(channel + i, 2 * pairs - 1);
      const unsigned other = own < pairs ? own + pairs : own - pairs;
      const float partner = exchange[other % kStrip][threadIdx.x - lane + other / kStrip];
      const float2 rotation = rotations[own < pairs ? own : other];
      const float rotated = x[i] * rotation.x + (own < pairs ? -partner : partner) * rotation.y;
      return own == channel + i ? rotated : x[i];
    });
  }
  bool finite = true;
#pragma unroll
  for (int i = 0; i < kStrip; ++i) finite &= isfinite(exchange[i][threadIdx.x | head_lanes]);
  if (!is_query && !finite) x = {is_value ? 0 : NAN};
  Io::Store(x, to + channel);
  if (!is_value || !ends_prefill) return;
#pragma unroll 1
  for (int i = 1; place.position % kPageTokens + i < kPageTokens; ++i) {
    Io::Store({}, to + i * dim + channel);
  }
}

}  // namespace

cudaError_t LaunchAppend(const Arguments& arguments, int decode_rows, Queue queue) {
  const AttentionSpec& spec = arguments.layer.spec;
  const int log_head_lanes = std::bit_width<unsigned>(spec.head_dim / kStrip - 1);
  const int threads = (spec.query_heads + 2 * spec.key_heads) << log_head_lanes;
  const DType dtype = arguments.rows.dtype;
  return LaunchKernel(dtype == DType::kFp32   ? Append<float>
                      : dtype == DType::kBf16 ? Append<__nv_bfloat16>
                                              : Append<__half>,
                      {.grid = dim3(arguments.rows.count, CeilDiv(threads, kAppendThreads)),
                       .block = kAppendThreads,
                       .stream = queue.stream,
                       .overlaps = queue.overlaps},
                      arguments, decode_rows, log_head_lanes);
}

}  // namespace rondo::cuda::attention
