#pragma once

#include <cuda_runtime_api.h>

namespace rondo::cuda {

// Where to enqueue a kernel.
struct Queue {
  cudaStream_t stream;
  bool overlaps = false;  // See overlap.cuh. The kernels ahead must change nothing but activations.
};

}  // namespace rondo::cuda
