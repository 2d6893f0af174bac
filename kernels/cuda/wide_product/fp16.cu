// The wide product in fp16.
#include "kernels/cuda/wide_product/kernel.cuh"

namespace rondo::cuda::wide {

template cudaError_t Launch<DType::kFp16>(const Arguments&, int, Queue);

}  // namespace rondo::cuda::wide
