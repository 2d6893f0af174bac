#pragma once

#include <cuda_runtime_api.h>

namespace rondo::cuda {

// Where to enqueue a kernel.
struct Queue {
  cudaStream_t stream;
  // Lets the kernel start before earlier ones end (overlap.cuh). Those must write nothing but
  // activations.
  bool overlaps = false;
};

}  // namespace rondo::cuda
