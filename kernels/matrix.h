// A matrix of weights as a checkpoint stores it: in floats, or quantised to 8 or 4 bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/dtype.h"

namespace rondo {

enum class Encoding {
  kFloat,  // The block's dtype.
  kFp8,    // A byte of E4M3, which is never NaN. The weight is that times its scale.
  // A nibble, the lower of each byte first, in rows padded to a multiple of 8. The weight is
  // (nibble - zero point) * scale.
  kInt4,
};

inline constexpr int kDefaultZeroPoint = 8;

// A scale that does not cover whole rows covers a multiple of this many columns.
inline constexpr int kScaleColumnAlignment = 8;

// Each scale of a quantised tensor covers a tile of it: a block, part of a row, a row, or all.
struct Scales {
  DType dtype = DType::kFp32;
  const std::byte* data = nullptr;  // Row-major, a value for each tile, and perhaps unaligned.
  int64_t tile_rows = 1;
  int64_t tile_columns = 1;
  int64_t per_row = 1;  // The tiles across the tensor. The last may be narrower.
  // Null for kDefaultZeroPoint. Otherwise nibbles, in 32-bit words that each hold those of 8 tiles
  // that lie one below the other.
  const std::byte* zero_points = nullptr;
  int64_t first_row = 0;  // Where a block starts in the tensor that it was cut from.

  // `row` counts from the start of the block.
  float ScaleAt(int64_t row, int64_t column) const;
  int ZeroPointAt(int64_t row, int64_t column) const;

  bool operator==(const Scales&) const = default;
};

// A [rows, columns] matrix, stacked from blocks of whole rows that still lie in a checkpoint's
// files. The blocks may differ in format. A back end copies them as it loads them: floats rounded
// to the network's dtype, and quantised weights still quantised.
struct Matrix {
  struct Block {
    int64_t rows = 0;
    DType dtype = DType::kFp32;       // If it is quantised, the dtype that the checkpoint runs in.
    const std::byte* data = nullptr;  // Row-major, and perhaps unaligned. Null for rows of zeros.
    Encoding encoding = Encoding::kFloat;
    Scales scales;  // Unless it is kFloat.

    int64_t RowBytes(int64_t columns) const;
    bool operator==(const Block&) const = default;
  };

  int64_t rows() const;
  bool IsQuantized() const;  // In any block.
  // A view of `count` rows from `first` on, or fewer at the matrix's end.
  Matrix Rows(int64_t first, int64_t count) const;
  bool operator==(const Matrix&) const = default;

  int64_t columns = 0;
  std::vector<Block> blocks;
};

float WidenFp8(uint8_t e4m3);

// Writes `count` dense rows of a matrix, from `first` on, in `dtype`. A quantised weight is scaled
// in fp32, and then rounded.
void ReadRows(const Matrix& matrix, int64_t first, int64_t count, DType dtype,
              std::span<std::byte> out);

// The matrix's size, with floats in `dtype` and quantised weights as they are, less their scales.
int64_t WeightBytes(const Matrix& matrix, DType dtype);

}  // namespace rondo
