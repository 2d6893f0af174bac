#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace rondo::bench {

// A kernel that only moves memory, for the floor: the copy engines do not reach its rate.
// `count` is a multiple of 1,024.
cudaError_t LaunchNegate(float* to, const float* from, int64_t count, cudaStream_t stream);

}  // namespace rondo::bench
