// A grid with a block for each value head of each segment, and heads along x.
#pragma once

#include <cstdint>

#include "kernels/cuda/key_heads.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/look_ahead.cuh"
#include "kernels/cuda/overlap.cuh"

namespace rondo::cuda {

struct HeadGrid {
  __device__ int KeyHead() const { return key_heads.Of(blockIdx.x); }

  KeyHeadMap key_heads;
  LookAhead look_ahead;
  // Whether the whole grid is resident at once. Its blocks then load and replay their states while
  // the previous kernel is still running: see overlap.cuh.
  bool starts_early;
};

// `resident` blocks of the kernel fit on a multiprocessor.
inline cudaError_t LaunchHeadGrid(void (*kernel)(Batch, HeadGrid), int threads, int resident,
                                  const Batch& batch, cudaStream_t stream) {
  const OperatorSpec& spec = batch.op.spec;
  const int64_t blocks = int64_t{batch.num_segments} * spec.value_heads;
  const HeadGrid grid = {
      .key_heads = KeyHeadMap::For(spec),
      .look_ahead = LookAhead::For(batch.gpu, spec.value_heads),
      .starts_early = batch.overlaps && blocks <= int64_t{resident} * batch.gpu.multiprocessors};
  return LaunchKernel(kernel,
                      {.grid = dim3(spec.value_heads, batch.num_segments),
                       .block = dim3(threads),
                       .stream = stream,
                       .overlaps = batch.overlaps},
                      batch, grid);
}

}  // namespace rondo::cuda
