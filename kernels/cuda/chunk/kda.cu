// The chunk scan of `kda`.
#include "kernels/cuda/chunk/kernel.cuh"

namespace rondo::cuda::chunk {

template cudaError_t Launch<Traits<true, true, 1>>(const Arguments&, cudaStream_t);
template cudaError_t Launch<Traits<true, true, 2>>(const Arguments&, cudaStream_t);

}  // namespace rondo::cuda::chunk
