// The CUDA kernels. A launcher only enqueues work, on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "kernels/operator_view.h"
#include "kernels/segment.h"

namespace rondo::cuda {

// All pointers are the device's, and aligned to 128 bytes.
struct Batch {
  OperatorView op;
  const Segment* segments;
  int num_segments;  // At least 1.
  int num_tokens;    // No segment reaches past this.
  int longest_segment;
  float* pool;
  const std::byte* input;  // Records.
  std::byte* output;
};

// Token by token, for any operator on any GPU, with any segments.
cudaError_t LaunchRecurrent(const Batch& batch, cudaStream_t stream);

// LaunchRecurrent for `diagonal`.
cudaError_t LaunchDiagonal(const Batch& batch, cudaStream_t stream);

struct Gpu {
  int compute_capability;  // 90 for sm_90.
  int multiprocessors;
};

constexpr Gpu GpuOf(const cudaDeviceProp& properties) {
  return {10 * properties.major + properties.minor, properties.multiProcessorCount};
}

// Whether an operator has a tensor-core prefill on a GPU.
bool HasChunkScan(const OperatorSpec& spec, const Gpu& gpu);

// Requires HasChunkScan, and segments that replay no journal and persist their state. Blocks start
// in the order of the segments, so the longest should come first.
cudaError_t LaunchChunkScan(const Batch& batch, const Gpu& gpu, cudaStream_t stream);

}  // namespace rondo::cuda
