// The chunk scan of `gdn`.
#include "kernels/cuda/chunk/kernel.cuh"

namespace rondo::cuda::chunk {

template cudaError_t Launch<Traits<true, false, 1>>(const Arguments&, cudaStream_t);
template cudaError_t Launch<Traits<true, false, 2>>(const Arguments&, cudaStream_t);

}  // namespace rondo::cuda::chunk
