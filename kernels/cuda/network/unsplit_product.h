// The decode product's kernel, for the rows of a prefill. Each output is summed in one piece, so
// the tiles can follow the batch, and the bits are those of LaunchWideProduct.
#pragma once

#include "kernels/cuda/network/quantized_product.h"

namespace rondo::cuda {

// Unlike the wide product's, its outputs may be fp32.
cudaError_t LaunchUnsplitProduct(const Product& product, const Gpu& gpu, Queue queue);

// It multiplies by the values that LaunchWidenWeights would write. Without a norm's weight,
// Epilogue::kAddToResidual only adds.
cudaError_t LaunchUnsplitProduct(const QuantizedWeight& weight, const Product& product,
                                 const ProductFusion& fusion, const Gpu& gpu, Queue queue);

}  // namespace rondo::cuda
