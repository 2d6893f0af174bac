#pragma once

#include "kernels/cuda/network/product.h"
#include "kernels/cuda/quantized_matrix.h"

namespace rondo::cuda {

// The most rows for Epilogue::kConvolve with quantised weights. With more, the kernel's few
// epilogue threads are slower than a separate convolution kernel.
inline constexpr int kMaxQuantizedConvolvedRows = 64;

// Replaces Product::weight.
struct QuantizedWeight {
  QuantizedMatrix codes;  // Requires `has_fragments`.
  MatrixPatch patch;      // If it has rows, the epilogue must be kStore or kConvolve.
};

// As LaunchDecodeProduct.
cudaError_t LaunchQuantizedProduct(const QuantizedWeight& weight, const Product& product,
                                   const ProductFusion& fusion, const Gpu& gpu, Queue queue);

}  // namespace rondo::cuda
