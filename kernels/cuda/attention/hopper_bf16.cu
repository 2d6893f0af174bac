// Hopper's prefill attention in bf16.
#include "kernels/cuda/attention/hopper.cuh"

namespace rondo::cuda::attention {

template cudaError_t LaunchHopperPrefill<DType::kBf16>(const PrefillArguments&, Queue);

}  // namespace rondo::cuda::attention
