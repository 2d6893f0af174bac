// Named, row-major, little-endian arrays. In inputs and outputs, the first dimension counts tokens.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/dtype.h"

namespace rondo::client {

// Borrows its data, which need not be aligned.
struct TensorView {
  std::string name;
  DType dtype = DType::kFp32;
  std::vector<int64_t> shape;
  std::span<const std::byte> data;
};

// Owns its data, as a string so that it can be moved out of a reply.
struct Tensor {
  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(data)); }
  TensorView view() const { return {name, dtype, shape, bytes()}; }

  std::string name;
  DType dtype = DType::kFp32;
  std::vector<int64_t> shape;
  std::string data;
};

std::vector<TensorView> ViewsOf(std::span<const Tensor> tensors);

// The first dimension of the first tensor, or 0 if there is none.
int64_t CountTokens(std::span<const TensorView> tensors);

// Requires tensors whose data match their shapes, and that hold those tokens.
std::vector<TensorView> SliceTokens(std::span<const TensorView> tensors, int64_t first,
                                    int64_t count);

// For example "bf16 [3, 2, 128]".
std::string DescribeType(DType dtype, std::span<const int64_t> shape);

}  // namespace rondo::client
