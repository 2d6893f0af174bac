// The chunk scan of `mamba3`.
#include "kernels/cuda/chunk/kernel.cuh"

namespace rondo::cuda::chunk {

template cudaError_t LaunchFamily<Family::kMamba3>(const Arguments&, Pass, cudaStream_t);

}  // namespace rondo::cuda::chunk
