// Looks for values that are not finite.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/dtype.h"

namespace rondo::cuda {

struct FiniteCheck {
  const std::byte* data;  // Anywhere that a kernel can address, aligned to an element.
  int64_t bytes;
  DType dtype;
  bool failed = false;  // The kernel only ever sets it.
};

// `checks` is in pinned memory, and is not empty.
cudaError_t LaunchFiniteChecks(std::span<FiniteCheck> checks, cudaStream_t stream);

}  // namespace rondo::cuda
