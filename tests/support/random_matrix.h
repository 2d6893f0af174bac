// Matrices of random weights in every format, with the exact values that they stand for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/matrix.h"

namespace rondo::test {

struct WeightFormat {
  std::string_view name;
  Encoding encoding = Encoding::kFloat;
  DType dtype = DType::kBf16;  // Of floats, or of scales.
  int64_t tile_rows = 1;       // Each is 0 for all.
  int64_t tile_columns = 0;
  bool zero_points = false;
};

inline constexpr WeightFormat kBf16Weights = {"bf16"};
inline constexpr WeightFormat kFp8BlockWeights = {"fp8_block", Encoding::kFp8, DType::kFp32, 128,
                                                  128};
inline constexpr WeightFormat kInt4GroupWeights = {"int4_group", Encoding::kInt4, DType::kBf16, 1,
                                                   128};
inline constexpr WeightFormat kQuantizedFormats[] = {
    kFp8BlockWeights,
    {"fp8_small_block", Encoding::kFp8, DType::kBf16, 24, 48},
    {"fp8_channel", Encoding::kFp8, DType::kBf16},
    {"fp8_tensor", Encoding::kFp8, DType::kFp32, 0, 0},
    kInt4GroupWeights,
    {"int4_group_32_zeros", Encoding::kInt4, DType::kFp16, 1, 32, true},
    {"int4_group_256_zeros", Encoding::kInt4, DType::kBf16, 1, 256, true},
    {"int4_channel", Encoding::kInt4, DType::kFp32}};

// Owns the blocks of its matrix, which are unaligned. Products with it are of the order of 1.
class RandomMatrix {
 public:
  RandomMatrix(int64_t columns, uint32_t seed) : matrix_{.columns = columns}, random_(seed) {}
  RandomMatrix(const RandomMatrix&) = delete;
  RandomMatrix& operator=(const RandomMatrix&) = delete;

  // Adds a block that is cut from a tensor, after that tensor's first `skipped` rows.
  void Add(const WeightFormat& format, int64_t rows, int64_t skipped = 0);
  void AddZeros(int64_t rows);

  const Matrix& matrix() const { return matrix_; }
  const std::vector<double>& values() const { return values_; }

  // From [tokens, columns] to [tokens, rows].
  std::vector<double> Multiply(std::span<const float> in) const;

 private:
  std::byte* Allocate(int64_t bytes);

  Matrix matrix_;
  std::mt19937 random_;
  std::vector<double> values_;
  std::deque<std::vector<std::byte>> storage_;
};

}  // namespace rondo::test
