// The wide product in bf16.
#include "kernels/cuda/wide_product/kernel.cuh"

namespace rondo::cuda::wide {

template cudaError_t Launch<DType::kBf16>(const Arguments&, int, Queue);

}  // namespace rondo::cuda::wide
