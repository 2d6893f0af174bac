// Only builds that define RONDO_WITH_CUDA have these functions. They need no driver to load.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/backend/backend.h"

namespace rondo {

// The free memory of GPU `device`, or why Rondo cannot use it: no driver, no such device, or one
// older than sm_80.
absl::StatusOr<int64_t> ProbeCudaDevice(int device);

// What the matrices of a network take of a GPU's memory.
int64_t CudaWeightBytes(const Network& network);

// At most what a back end takes of the GPU's memory besides its pool_bytes: weights, activations
// and the lanes' buffers.
int64_t CudaBytesBeyondPool(const BackendOptions& options);

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int device, const BackendOptions& options);

}  // namespace rondo
