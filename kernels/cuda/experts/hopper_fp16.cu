#include "kernels/cuda/experts/hopper.cuh"

namespace rondo::cuda::experts {

template cudaError_t LaunchHopperProduct<DType::kFp16>(const ProductArguments&, const Gpu&, Queue);

}  // namespace rondo::cuda::experts
