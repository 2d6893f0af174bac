// A value is infinite or NaN if all the bits of its exponent are set, so nothing is converted. The
// blocks of one check stride over its 16-byte pieces.
#include <algorithm>

#include "kernels/cuda/finite.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kBlockBytes = 64 << 10;
constexpr int64_t kMaxBlocks = 512;  // Of one check.

// The word holds one fp32 value, or two of 16 bits.
__device__ bool HasFullExponent(DType dtype, uint32_t word) {
  const uint32_t low = dtype == DType::kFp16 ? 0x7c00 : 0x7f80;
  const uint32_t high = low << 16;
  return (word & high) == high || (dtype != DType::kFp32 && (word & low) == low);
}

__global__ void __launch_bounds__(kThreads) CheckFinite(FiniteCheck* checks) {
  // The check is in host memory, so one thread reads it for the block.
  __shared__ alignas(FiniteCheck) std::byte copy[sizeof(FiniteCheck)];
  if (threadIdx.x == 0) *reinterpret_cast<FiniteCheck*>(copy) = checks[blockIdx.x];
  __syncthreads();
  const auto [data, bytes, dtype, failed] = *reinterpret_cast<const FiniteCheck*>(copy);
  const int64_t first = blockIdx.y * kThreads + threadIdx.x;
  const int64_t step = gridDim.y * kThreads;
  const bool aligned = reinterpret_cast<uintptr_t>(data) % sizeof(uint4) == 0;
  const int64_t pieces = aligned ? bytes / sizeof(uint4) : 0;

  bool found = false;
#pragma unroll 4
  for (int64_t piece = first; piece < pieces; piece += step) {
    const uint4 words = reinterpret_cast<const uint4*>(data)[piece];
    for (const uint32_t word : {words.x, words.y, words.z, words.w}) {
      found |= HasFullExponent(dtype, word);
    }
  }
  // The tail, or all of an unaligned range, is read 16 bits at a time. An fp32 value's exponent is
  // in the second of its two.
  const auto* halves = reinterpret_cast<const uint16_t*>(data);
  for (int64_t half = pieces * 8 + first; half < bytes / 2; half += step) {
    if (dtype != DType::kFp32 || half % 2 == 1) {
      found |= HasFullExponent(dtype, uint32_t{halves[half]} << 16);
    }
  }
  if (__syncthreads_or(found) && threadIdx.x == 0) checks[blockIdx.x].failed = true;
}

}  // namespace

cudaError_t LaunchFiniteChecks(std::span<FiniteCheck> checks, cudaStream_t stream) {
  int64_t longest = 1;
  for (const FiniteCheck& check : checks) longest = std::max(longest, check.bytes);
  const dim3 grid(checks.size(), std::min(CeilDiv(longest, kBlockBytes), kMaxBlocks));
  CheckFinite<<<grid, kThreads, 0, stream>>>(checks.data());
  return cudaGetLastError();
}

}  // namespace rondo::cuda
