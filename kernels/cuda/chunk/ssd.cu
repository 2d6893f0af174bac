// The chunk scan of `ssd` and `simple_gla`.
#include "kernels/cuda/chunk/kernel.cuh"

namespace rondo::cuda::chunk {

template cudaError_t Launch<Traits<false, false, 1>>(const Arguments&, cudaStream_t);
template cudaError_t Launch<Traits<false, false, 2>>(const Arguments&, cudaStream_t);
template cudaError_t Launch<Traits<false, false, 2, 2>>(const Arguments&, cudaStream_t);

}  // namespace rondo::cuda::chunk
