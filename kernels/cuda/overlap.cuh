// Programmatic dependent launch (PDL). A decode step is hundreds of kernels of a few microseconds.
// On Hopper a kernel can start, and load what is constant, while the previous one is still running.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#include "kernels/cuda/queue.h"

namespace rondo::cuda {

// Lets the next kernel of the stream start, once every block has called this or AwaitPredecessor.
// If each kernel calls it on entry, any number of them can be running at once. So until a kernel
// has called AwaitResults, it may read only what none of the earlier ones writes.
__device__ __forceinline__ void AdmitSuccessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits until the previous kernel has ended and its writes are visible. A kernel that overlaps must
// call it in at least one thread, even if it has no work. Its own end then implies the end of all
// earlier kernels, which the next kernel relies on.
__device__ __forceinline__ void AwaitResults() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, and then lets the next kernel start.
__device__ __forceinline__ void AwaitPredecessor() {
  AwaitResults();
  AdmitSuccessor();
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  cudaStream_t stream;
  bool overlaps = false;  // Only where CanOverlap.
  unsigned cluster = 0;   // Blocks of a cluster, along x, if the kernel has clusters.
};

template <typename... Parameters>
cudaError_t LaunchKernel(void (*kernel)(Parameters...), const LaunchShape& shape,
                         const Parameters&... arguments) {
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (shape.overlaps) {
    attributes[count++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                           .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (shape.cluster > 0) {
    attributes[count++] = {.id = cudaLaunchAttributeClusterDimension,
                           .val = {.clusterDim = {shape.cluster, 1, 1}}};
  }
  const cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                     .blockDim = shape.block,
                                     .dynamicSmemBytes = shape.shared_bytes,
                                     .stream = shape.stream,
                                     .attrs = attributes,
                                     .numAttrs = count};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Opts a kernel in to more than 48 KiB of shared memory. The limit must not depend on the batch or
// the model: lanes launch from their own threads, so one could lower it just before another's
// launch.
template <typename... Parameters>
cudaError_t SetSharedLimit(void (*kernel)(Parameters...), size_t bytes) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

// Does both, for a kernel whose every launch has the same `shared_bytes`.
template <typename... Parameters>
cudaError_t LaunchWithShared(void (*kernel)(Parameters...), int blocks, int threads,
                             size_t shared_bytes, Queue queue, const Parameters&... arguments) {
  const cudaError_t error = SetSharedLimit(kernel, shared_bytes);
  if (error != cudaSuccess) return error;
  return LaunchKernel(kernel,
                      {.grid = dim3(blocks),
                       .block = dim3(threads),
                       .shared_bytes = shared_bytes,
                       .stream = queue.stream,
                       .overlaps = queue.overlaps},
                      arguments...);
}

}  // namespace rondo::cuda
