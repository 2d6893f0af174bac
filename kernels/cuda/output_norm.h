// A gated norm that a decode's recurrence applies to its own outputs, in place of a Modulate.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/deferred_norm.h"
#include "kernels/cuda/launch.h"
#include "kernels/network.h"

namespace rondo::cuda {

struct OutputNorm {
  static constexpr int kPartColumns = 32;  // Squares are first summed over so many outputs.
  static constexpr int kMaxHeadParts = 8;

  const float* weight = nullptr;  // Null for no norm.
  int64_t gate;                   // Its byte offset in a record, a multiple of 16.
  Activation activation;
  GateNorm norm;
  float epsilon;
  // With parts, the norm is of all heads together, and left to the next product. Otherwise it is of
  // each head.
  DeferredNorm deferred;
};

// On Hopper, for the tuned kernel of a family with one decay a head.
bool HasOutputNorm(const OperatorSpec& spec, const Gpu& gpu);

// LaunchRecurrent for segments of at most kMaxDecodeTokens.
cudaError_t LaunchRecurrent(const Batch& batch, const OutputNorm& norm, cudaStream_t stream);

}  // namespace rondo::cuda
