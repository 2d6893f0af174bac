// A gated norm that a decode's recurrence applies to its own outputs, in place of a Modulate.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/deferred_norm.h"
#include "kernels/cuda/launch.h"
#include "kernels/network.h"

namespace rondo::cuda {

struct OutputNorm {
  static constexpr int kPartColumns = 32;  // Squares are first summed in parts of this size.
  static constexpr int kMaxHeadParts = 8;

  const float* weight = nullptr;  // Null for no norm.
  int64_t gate;                   // Its byte offset in a record, a multiple of 16.
  Activation activation;
  GateNorm norm;
  float epsilon;
  // If `deferred.parts` is positive, all heads are normalised together, and the next GEMM finishes
  // the norm. Otherwise each head is normalised by itself.
  DeferredNorm deferred;
};

// Whether the decode kernel can apply an OutputNorm. It can on Hopper for `gdn`, `ssd` and
// `simple_gla`, with 16-bit inputs, K = 128 and V a multiple of 64.
bool HasOutputNorm(const OperatorSpec& spec, const Gpu& gpu);

// LaunchRecurrent for segments of at most kMaxDecodeTokens.
cudaError_t LaunchRecurrent(const Batch& batch, const OutputNorm& norm, cudaStream_t stream);

}  // namespace rondo::cuda
