// The chunk scan of `ssd` and `simple_gla`.
#include "kernels/cuda/chunk/kernel.cuh"

namespace rondo::cuda::chunk {

template cudaError_t LaunchFamily<Family::kSsd>(const Arguments&, Pass, cudaStream_t);

}  // namespace rondo::cuda::chunk
