// Describes a matrix in global memory to Hopper's Tensor Memory Accelerator (TMA).
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

#include "kernels/cuda/driver.h"

namespace rondo::cuda {

// The width of a box, which is that of the 128-byte swizzle.
inline constexpr int kBoxColumns = 64;

// A tensor of 16-bit elements. The innermost dimension comes first, and has no stride.
struct MappedTensor {
  const void* data;
  std::span<const cuuint64_t> sizes;
  std::span<const cuuint64_t> byte_strides;
  std::span<const cuuint32_t> box;
  CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
};

inline cudaError_t MapTensor(const MappedTensor& tensor, CUtensorMap& map) {
  static const auto encode =
      FindInDriver<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (encode == nullptr) return cudaErrorSymbolNotFound;
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, tensor.sizes.size(),
             const_cast<void*>(tensor.data), tensor.sizes.data(), tensor.byte_strides.data(),
             tensor.box.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE, tensor.swizzle,
             tensor.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// A row-major matrix of 16-bit elements. Its address and row_bytes are multiples of 16.
struct MappedMatrix {
  const void* data;
  int64_t rows;
  int64_t columns;
  int64_t row_bytes;
  int box_rows;
  CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
};

// A copy through the map moves a box of box_rows x kBoxColumns, in the swizzle that wgmma reads.
// Whatever lies outside the matrix arrives as zeros.
inline cudaError_t MapMatrix(const MappedMatrix& matrix, CUtensorMap& map) {
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.columns),
                              static_cast<cuuint64_t>(matrix.rows)};
  const auto row_bytes = static_cast<cuuint64_t>(matrix.row_bytes);
  const cuuint32_t box[] = {kBoxColumns, static_cast<cuuint32_t>(matrix.box_rows)};
  return MapTensor({matrix.data, sizes, {&row_bytes, 1}, box, matrix.promotion}, map);
}

}  // namespace rondo::cuda
