// A grid with a block for each value head of each segment, and heads along x.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/round_up.h"

namespace rondo::cuda {

struct HeadGrid {
  __device__ int KeyHead() const { return blockIdx.x * key_heads_per_head >> 32; }

  uint64_t key_heads_per_head;  // In units of 2^-32, rounded up, so that no block has to divide.
  // A grid that is resident all at once can have its states ready before the kernel ahead ends.
  bool starts_early;
};

// `resident` blocks of the kernel fit on a multiprocessor.
inline cudaError_t LaunchHeadGrid(void (*kernel)(Batch, HeadGrid), int threads, int resident,
                                  const Batch& batch, cudaStream_t stream) {
  const OperatorSpec& spec = batch.op.spec;
  const int64_t blocks = int64_t{batch.num_segments} * spec.value_heads;
  const HeadGrid grid = {
      .key_heads_per_head = CeilDiv(uint64_t{1} << 32, spec.value_heads / spec.key_heads),
      .starts_early = batch.overlaps && blocks <= int64_t{resident} * batch.gpu.multiprocessors};
  return LaunchKernel(kernel,
                      {.grid = dim3(spec.value_heads, batch.num_segments),
                       .block = dim3(threads),
                       .stream = stream,
                       .overlaps = batch.overlaps},
                      batch, grid);
}

}  // namespace rondo::cuda
