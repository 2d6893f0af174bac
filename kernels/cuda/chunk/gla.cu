// The chunk scan of `gla`.
#include "kernels/cuda/chunk/kernel.cuh"

namespace rondo::cuda::chunk {

template cudaError_t LaunchFamily<Family::kGla>(const Arguments&, Pass, cudaStream_t);

}  // namespace rondo::cuda::chunk
