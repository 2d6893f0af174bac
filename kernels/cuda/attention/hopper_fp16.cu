// Hopper's prefill attention in fp16.
#include "kernels/cuda/attention/hopper.cuh"

namespace rondo::cuda::attention {

template cudaError_t LaunchHopperPrefill<DType::kFp16>(const PrefillArguments&, Queue);

}  // namespace rondo::cuda::attention
