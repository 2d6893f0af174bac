// The chunk scan of `gdn`.
#include "kernels/cuda/chunk/kernel.cuh"

namespace rondo::cuda::chunk {

template cudaError_t LaunchFamily<Family::kGdn>(const Arguments&, Pass, cudaStream_t);

}  // namespace rondo::cuda::chunk
