// The chunk scan of `gla`.
#include "kernels/cuda/chunk/kernel.cuh"

namespace rondo::cuda::chunk {

template cudaError_t Launch<Traits<false, true, 1>>(const Arguments&, cudaStream_t);
template cudaError_t Launch<Traits<false, true, 2>>(const Arguments&, cudaStream_t);

}  // namespace rondo::cuda::chunk
