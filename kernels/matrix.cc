#include "kernels/matrix.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/round_up.h"

namespace rondo {
namespace {

int NibbleAt(const std::byte* data, int64_t index) {
  return (std::to_integer<int>(data[index / 2]) >> (index % 2 * 4)) & 15;
}

void Dequantize(const Matrix::Block& block, int64_t row, std::span<float> values) {
  const int64_t columns = std::ssize(values);
  const std::byte* data = block.data + row * block.RowBytes(columns);
  for (int64_t first = 0; first < columns; first += block.scales.tile_columns) {
    const float scale = block.scales.ScaleAt(row, first);
    const int zero = block.scales.ZeroPointAt(row, first);
    const int64_t end = std::min(columns, first + block.scales.tile_columns);
    for (int64_t i = first; i < end; ++i) {
      values[i] =
          scale * (block.encoding == Encoding::kFp8 ? WidenFp8(std::to_integer<uint8_t>(data[i]))
                                                    : static_cast<float>(NibbleAt(data, i) - zero));
    }
  }
}

void ReadBlock(const Matrix::Block& block, int64_t columns, DType dtype, std::byte* out) {
  const int64_t row_bytes = columns * SizeOf(dtype);
  if (block.data == nullptr) {
    std::fill_n(out, block.rows * row_bytes, std::byte{0});
  } else if (block.encoding == Encoding::kFloat) {
    ConvertElements(block.dtype, block.data, dtype, out, block.rows * columns);
  } else {
    std::vector<float> values(columns);
    for (int64_t row = 0; row < block.rows; ++row) {
      Dequantize(block, row, values);
      ConvertElements(DType::kFp32, std::as_bytes(std::span(values)).data(), dtype,
                      out + row * row_bytes, columns);
    }
  }
}

}  // namespace

float Scales::ScaleAt(int64_t row, int64_t column) const {
  return LoadElement(dtype, data, (first_row + row) / tile_rows * per_row + column / tile_columns);
}

int Scales::ZeroPointAt(int64_t row, int64_t column) const {
  if (zero_points == nullptr) return kDefaultZeroPoint;
  const int64_t tile_row = (first_row + row) / tile_rows;
  return NibbleAt(zero_points, (tile_row / 8 * per_row + column / tile_columns) * 8 + tile_row % 8);
}

int64_t Matrix::Block::RowBytes(int64_t columns) const {
  if (encoding == Encoding::kFloat) return columns * SizeOf(dtype);
  return encoding == Encoding::kFp8 ? columns : RoundUp(columns, 8) / 2;
}

int64_t Matrix::rows() const {
  int64_t rows = 0;
  for (const Block& block : blocks) rows += block.rows;
  return rows;
}

bool Matrix::IsQuantized() const {
  return std::ranges::any_of(blocks,
                             [](const Block& block) { return block.encoding != Encoding::kFloat; });
}

Matrix Matrix::Rows(int64_t first, int64_t count) const {
  Matrix part = {.columns = columns};
  for (Block block : blocks) {
    const int64_t skipped = std::min(first, block.rows);
    block.rows = std::min(count, block.rows - skipped);
    first -= skipped;
    count -= block.rows;
    if (block.rows == 0) continue;
    if (block.data != nullptr) block.data += skipped * block.RowBytes(columns);
    if (block.encoding != Encoding::kFloat) block.scales.first_row += skipped;
    part.blocks.push_back(block);
  }
  return part;
}

float WidenFp8(uint8_t e4m3) {
  static const std::array<float, 256> values = [] {
    std::array<float, 256> table = {};
    for (int bits = 0; bits < 128; ++bits) {
      const int exponent = bits >> 3;
      const int mantissa = (bits & 7) + (exponent > 0 ? 8 : 0);
      table[bits] = std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - 10);
      table[128 + bits] = -table[bits];
    }
    return table;
  }();
  return values[e4m3];
}

void ReadRows(const Matrix& matrix, int64_t first, int64_t count, DType dtype,
              std::span<std::byte> out) {
  for (const Matrix::Block& block : matrix.Rows(first, count).blocks) {
    ReadBlock(block, matrix.columns, dtype, out.data());
    out = out.subspan(block.rows * matrix.columns * SizeOf(dtype));
  }
}

int64_t WeightBytes(const Matrix& matrix, DType dtype) {
  int64_t bytes = 0;
  for (Matrix::Block block : matrix.blocks) {
    block.dtype = dtype;
    bytes += block.rows * block.RowBytes(matrix.columns);
  }
  return bytes;
}

}  // namespace rondo
