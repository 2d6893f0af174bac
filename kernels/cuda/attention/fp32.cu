// Attention in true fp32, for decode and prefill alike. It uses no tensor cores, and is meant for
// checking a model rather than for serving one.
//
// Work. A block has one query head of one row. Its warps take the keys in turn, a few at a time,
// with a lane for every fourth channel, and then merge their parts in a fixed order.
#include "kernels/cuda/attention/part.cuh"
#include "kernels/cuda/overlap.cuh"

namespace rondo::cuda::attention {
namespace {

constexpr int kFp32Warps = 8;
constexpr int kKeysInFlight = 4;
constexpr int kWarpChannels = 32 * Part::kChannels;

// A lane has `Strips` strips of four channels, kWarpChannels apart.
template <int Strips>
__global__ void __launch_bounds__(32 * kFp32Warps)
    AttendFp32(const __grid_constant__ Arguments arguments) {
  __shared__ __align__(16) float parts[kFp32Warps][PartFloats(Strips * kWarpChannels)];
  const AttentionSpec& spec = arguments.layer.spec;
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const int warp = threadIdx.x / 32;
  const TokenPlace place = arguments.places[row];
  AwaitPredecessor();
  if (place.pages == nullptr) return;

  const auto channel_of = [](int strip) -> int {
    return strip * kWarpChannels + threadIdx.x % 32 * Part::kChannels;
  };
  const auto load = [&](const float* channels, int strip) {
    const int channel = channel_of(strip);
    return channel < spec.head_dim ? *reinterpret_cast<const float4*>(channels + channel)
                                   : float4{};
  };
  float4 query[Strips];
#pragma unroll
  for (int s = 0; s < Strips; ++s) {
    query[s] = load(arguments.Head<float>(row, arguments.layer.query, head), s);
  }

  Part own[Strips];
  const int key_head = head / GroupSize(spec);
  for (int first = FirstVisibleKey(spec, place.position) + warp * kKeysInFlight;
       first <= place.position; first += kFp32Warps * kKeysInFlight) {
    float scores[kKeysInFlight] = {};
    float4 values[kKeysInFlight][Strips];
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const int key = min(first + i, place.position);
#pragma unroll
      for (int s = 0; s < Strips; ++s) {
        const float4 k = load(arguments.Cached<float>(place.pages, Half::kKeys, key_head, key), s);
        values[i][s] = load(arguments.Cached<float>(place.pages, Half::kValues, key_head, key), s);
        scores[i] += query[s].x * k.x + query[s].y * k.y + query[s].z * k.z + query[s].w * k.w;
      }
    }
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      for (int distance = 1; distance < 32; distance *= 2) {
        scores[i] += __shfl_xor_sync(~0U, scores[i], distance);
      }
      if (first + i > place.position) continue;
#pragma unroll
      for (int s = 0; s < Strips; ++s) {
        own[s].Merge({values[i][s], scores[i] * (spec.scale * kLog2E), 1});
      }
    }
  }

#pragma unroll
  for (int s = 0; s < Strips; ++s) own[s].Store(parts[warp], Strips * kWarpChannels, channel_of(s));
  __syncthreads();
  const int channel = threadIdx.x * Part::kChannels;
  if (channel >= spec.head_dim) return;
  Part total;
  for (const float* part : parts) total.Merge(Part::Load(part, Strips * kWarpChannels, channel));
  Output<float>(arguments, row, head, channel).Write(total);
}

}  // namespace

cudaError_t LaunchFp32(const Arguments& arguments, Queue queue) {
  const AttentionSpec& spec = arguments.layer.spec;
  return LaunchKernel(spec.head_dim <= kWarpChannels ? AttendFp32<1> : AttendFp32<2>,
                      {.grid = dim3(arguments.rows.count, spec.query_heads),
                       .block = 32 * kFp32Warps,
                       .stream = queue.stream,
                       .overlaps = queue.overlaps},
                      arguments);
}

}  // namespace rondo::cuda::attention
