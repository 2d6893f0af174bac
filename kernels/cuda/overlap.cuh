// A decode step of a network is hundreds of kernels of a few microseconds each. On Hopper a kernel
// can start, and load what is constant, while the one ahead of it in the stream is still running.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace rondo::cuda {

// Waits for the results of the kernel ahead, and lets the one behind start. Every thread of a
// kernel that overlaps must call it, or the one behind could take that kernel's end for the end of
// both.
__device__ __forceinline__ void AwaitPredecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  cudaStream_t stream;
  bool overlaps = false;  // Only where CanOverlap.
};

template <typename... Parameters>
cudaError_t LaunchKernel(void (*kernel)(Parameters...), const LaunchShape& shape,
                         const Parameters&... arguments) {
  cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                 .val = {.programmaticStreamSerializationAllowed = 1}};
  const cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                     .blockDim = shape.block,
                                     .dynamicSmemBytes = shape.shared_bytes,
                                     .stream = shape.stream,
                                     .attrs = &overlap,
                                     .numAttrs = shape.overlaps ? 1U : 0U};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace rondo::cuda
