// Copies between a slot's window ring and its canonical form. Pointers are the device's, and the
// launchers only enqueue work.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "kernels/window_ring.h"

namespace rondo::cuda {

cudaError_t LaunchRingExport(const RingTokens& tokens, const std::byte* pool, float* canonical,
                             cudaStream_t stream);
cudaError_t LaunchRingImport(const RingTokens& tokens, const float* canonical, std::byte* pool,
                             cudaStream_t stream);

}  // namespace rondo::cuda
