// The chunk scan of `kda`.
#include "kernels/cuda/chunk/kernel.cuh"

namespace rondo::cuda::chunk {

template cudaError_t LaunchFamily<Family::kKda>(const Arguments&, Pass, cudaStream_t);

}  // namespace rondo::cuda::chunk
