#pragma once

#include "kernels/cuda/network/product.h"
#include "kernels/cuda/quantized_matrix.h"

namespace rondo::cuda {

// For Epilogue::kConvolve. With more rows, its few finishing threads are slower than a kernel
// apart.
inline constexpr int kMaxQuantizedConvolvedRows = 64;

// What takes the place of a product's weight.
struct QuantizedWeight {
  QuantizedMatrix codes;  // It `has_fragments`.
  MatrixPatch patch;      // With any rows, the epilogue must be kStore or kConvolve.
};

// As LaunchDecodeProduct.
cudaError_t LaunchQuantizedProduct(const QuantizedWeight& weight, const Product& product,
                                   const ProductFusion& fusion, const Gpu& gpu, Queue queue);

}  // namespace rondo::cuda
