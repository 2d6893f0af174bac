// A matrix product of a network, and Rondo's own kernel for those with few rows.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/network/launch.h"

namespace rondo::cuda {

// For each of the rows, out = scale * weight · in + bias, summed in fp32. All pointers are the
// device's, and aligned to 16 bytes.
struct Product {
  const std::byte* weight;  // [out_columns.count, in_columns.count], in the dtype of `in`.
  const std::byte* bias;    // In the dtype of `out`, or null.
  Rows in;
  Columns in_columns;
  Rows out;
  Columns out_columns;
  float scale = 1;
};

// Whether LaunchThinProduct can run a product: 16-bit inputs and few rows, on Hopper.
bool IsThin(const Product& product, const Gpu& gpu);

cudaError_t LaunchThinProduct(const Product& product, const Gpu& gpu, Queue queue);

}  // namespace rondo::cuda
