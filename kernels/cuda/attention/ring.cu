// Copies a sliding window's keys and values between a slot's ring and fp32 (kernels/window_ring.h).
//
// Work. A block takes one token, and its warps take the heads in turn. The copy to or from the host
// that goes with it takes far longer.
#include "kernels/cuda/attention/ring.h"
#include "kernels/cuda/element.cuh"

namespace rondo::cuda {
namespace {

constexpr int kRingWarps = 8;

// Calls visit(the head's offset in the pool, a channel, its index in the canonical form).
template <typename Visit>
__device__ void ForEachChannel(const RingTokens& tokens, Visit visit) {
  for (int head = threadIdx.y; head < tokens.heads; head += kRingWarps) {
    const int64_t offset = tokens.OffsetOf(blockIdx.x, head);
    const int64_t first = blockIdx.x * tokens.token_floats() + head * tokens.head_dim;
    for (int channel = threadIdx.x; channel < tokens.head_dim; channel += blockDim.x) {
      visit(offset, channel, first + channel);
    }
  }
}

__global__ void ExportRing(const RingTokens tokens, const std::byte* pool, float* canonical) {
  ForEachChannel(tokens, [&](int64_t offset, int channel, int64_t index) {
    canonical[index] = offset == RingTokens::kNoToken
                           ? 0
                           : ToFloat(tokens.dtype, LoadBits(tokens.dtype, pool + offset, channel));
  });
}

__global__ void ImportRing(const RingTokens tokens, const float* canonical, std::byte* pool) {
  ForEachChannel(tokens, [&](int64_t offset, int channel, int64_t index) {
    if (offset == RingTokens::kNoToken) return;
    StoreFloat(tokens.dtype, canonical[index], pool + offset, channel);
  });
}

}  // namespace

cudaError_t LaunchRingExport(const RingTokens& tokens, const std::byte* pool, float* canonical,
                             cudaStream_t stream) {
  ExportRing<<<tokens.tokens, dim3(32, kRingWarps), 0, stream>>>(tokens, pool, canonical);
  return cudaGetLastError();
}

cudaError_t LaunchRingImport(const RingTokens& tokens, const float* canonical, std::byte* pool,
                             cudaStream_t stream) {
  ImportRing<<<tokens.tokens, dim3(32, kRingWarps), 0, stream>>>(tokens, canonical, pool);
  return cudaGetLastError();
}

}  // namespace rondo::cuda
