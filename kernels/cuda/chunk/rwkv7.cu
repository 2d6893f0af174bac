// The chunk scan of `rwkv7`.
#include "kernels/cuda/chunk/kernel.cuh"

namespace rondo::cuda::chunk {

template cudaError_t LaunchFamily<Family::kRwkv7>(const Arguments&, Pass, cudaStream_t);

}  // namespace rondo::cuda::chunk
