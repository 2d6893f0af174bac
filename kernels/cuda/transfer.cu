// Copies by the multiprocessors, which reach pinned host memory directly. A block moves 16 KiB of
// one transfer, with all its loads in flight at once to cover the latency of the bus.
#include <algorithm>

#include "kernels/cuda/launch.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;
constexpr int64_t kBlockBytes = sizeof(uint4) * kThreads * kLoads;

__global__ void __launch_bounds__(kThreads) Copy(const Transfer* transfers) {
  const Transfer transfer = transfers[blockIdx.y];
  const int64_t offset = blockIdx.x * kBlockBytes;
  const int bytes = static_cast<int>(min(transfer.bytes - offset, int64_t{kBlockBytes}));
  auto* to = static_cast<std::byte*>(transfer.to) + offset;
  const auto* from = static_cast<const std::byte*>(transfer.from) + offset;

  const bool aligned =
      (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % sizeof(uint4) == 0;
  const int pieces = aligned && bytes > 0 ? bytes / static_cast<int>(sizeof(uint4)) : 0;
  uint4 loaded[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int piece = i * kThreads + threadIdx.x;
    if (piece < pieces) loaded[i] = reinterpret_cast<const uint4*>(from)[piece];
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int piece = i * kThreads + threadIdx.x;
    if (piece < pieces) reinterpret_cast<uint4*>(to)[piece] = loaded[i];
  }
  for (int at = pieces * sizeof(uint4) + threadIdx.x; at < bytes; at += kThreads) to[at] = from[at];
}

}  // namespace

cudaError_t LaunchTransfers(std::span<const Transfer> transfers, cudaStream_t stream) {
  int64_t longest = 0;
  for (const Transfer& transfer : transfers) longest = std::max(longest, transfer.bytes);
  if (longest == 0) return cudaSuccess;
  const dim3 grid(CeilDiv(longest, kBlockBytes), transfers.size());
  Copy<<<grid, kThreads, 0, stream>>>(transfers.data());
  return cudaGetLastError();
}

}  // namespace rondo::cuda
