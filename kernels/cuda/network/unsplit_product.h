// The decode GEMM's kernel without split-K, for a prefill's rows. One block sums all the inputs of
// an output in order, so the tiling may depend on the batch, and the bits are those of
// LaunchWideProduct.
#pragma once

#include "kernels/cuda/network/quantized_product.h"

namespace rondo::cuda {

// Unlike LaunchWideProduct, it can write fp32 outputs.
cudaError_t LaunchUnsplitProduct(const Product& product, const Gpu& gpu, Queue queue);

// It multiplies by the values that LaunchWidenWeights would write. Without a norm's weight,
// Epilogue::kAddToResidual only adds.
cudaError_t LaunchUnsplitProduct(const QuantizedWeight& weight, const Product& product,
                                 const ProductFusion& fusion, const Gpu& gpu, Queue queue);

}  // namespace rondo::cuda
