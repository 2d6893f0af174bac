#pragma once

#include "kernels/cuda/network/product.h"
#include "kernels/cuda/quantized_matrix.h"

namespace rondo::cuda {

// Of one block, and so of Epilogue::kConvolve. Widened weights take the registers that more would
// need.
inline constexpr int kMaxQuantizedRows = 64;

// What takes the place of a product's weight.
struct QuantizedWeight {
  QuantizedMatrix codes;  // It `has_fragments`.
  MatrixPatch patch;      // With any rows, the epilogue must be kStore or kConvolve.
};

// As LaunchDecodeProduct.
cudaError_t LaunchQuantizedProduct(const QuantizedWeight& weight, const Product& product,
                                   const ProductFusion& fusion, const Gpu& gpu, Queue queue);

}  // namespace rondo::cuda
