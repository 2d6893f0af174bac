#include "tests/bench/negate.h"

namespace rondo::bench {
namespace {

constexpr int kThreads = 256;

__global__ void Negate(float4* to, const float4* from) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const float4 x = from[index];
  to[index] = {-x.x, -x.y, -x.z, -x.w};
}

}  // namespace

cudaError_t LaunchNegate(float* to, const float* from, int64_t count, cudaStream_t stream) {
  Negate<<<count / 4 / kThreads, kThreads, 0, stream>>>(reinterpret_cast<float4*>(to),
                                                        reinterpret_cast<const float4*>(from));
  return cudaGetLastError();
}

}  // namespace rondo::bench
