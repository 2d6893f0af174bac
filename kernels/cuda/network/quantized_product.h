#pragma once

#include "kernels/cuda/network/product.h"
#include "kernels/cuda/quantized_matrix.h"

namespace rondo::cuda {

// Of one block, and so of Epilogue::kConvolve. Widened weights take the registers that more would
// need.
inline constexpr int kMaxQuantizedRows = 64;

// As LaunchDecodeProduct, with a matrix that `has_fragments` in place of the product's weight.
cudaError_t LaunchQuantizedProduct(const QuantizedMatrix& weight, const Product& product,
                                   const ProductFusion& fusion, const Gpu& gpu, Queue queue);

}  // namespace rondo::cuda
