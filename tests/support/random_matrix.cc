#include "tests/support/random_matrix.h"

#include <cmath>
#include <numeric>

#include "kernels/round_up.h"

namespace rondo::test {
namespace {

// Written from the format's definition, to be independent of the code under test.
double ValueOfE4m3(uint32_t bits) {
  const int exponent = static_cast<int>(bits >> 3) & 15;
  const double fraction = (bits & 7) / 8.0;
  const double size = exponent == 0 ? fraction / 64 : std::ldexp(1 + fraction, exponent - 7);
  return bits < 128 ? size : -size;
}

void PutNibble(std::byte* data, int64_t index, uint32_t nibble) {
  data[index / 2] |= static_cast<std::byte>(nibble << (index % 2 * 4));
}

}  // namespace

std::byte* RandomMatrix::Allocate(int64_t bytes) {
  return storage_.emplace_back(bytes + 1).data() + 1;
}

void RandomMatrix::Add(const WeightFormat& format, int64_t rows, int64_t skipped) {
  const int64_t columns = matrix_.columns;
  const int64_t all_rows = skipped + rows;
  const float size = 1 / std::sqrt(static_cast<float>(columns));
  Matrix::Block block = {.rows = all_rows, .dtype = format.dtype, .encoding = format.encoding};
  std::byte* data = Allocate(all_rows * block.RowBytes(columns));
  block.data = data;
  std::vector<double> values(all_rows * columns);

  if (format.encoding == Encoding::kFloat) {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      StoreElement(format.dtype, std::uniform_real_distribution(-size, size)(random_), data, i);
      values[i] = LoadElement(format.dtype, data, i);
    }
  } else {
    const bool fp8 = format.encoding == Encoding::kFp8;
    const int64_t tile_rows = format.tile_rows > 0 ? format.tile_rows : all_rows;
    const int64_t tile_columns = format.tile_columns > 0 ? format.tile_columns : columns;
    const int64_t per_row = CeilDiv(columns, tile_columns);
    const int64_t tiles = CeilDiv(all_rows, tile_rows) * per_row;
    std::byte* scales = Allocate(tiles * SizeOf(format.dtype));
    std::byte* zero_points = format.zero_points ? Allocate(4 * (tiles / 8 + per_row)) : nullptr;
    std::vector<int> zeros(tiles, 8);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const float scale = std::uniform_real_distribution(0.5F, 2.0F)(random_) * size;
      StoreElement(format.dtype, scale / (fp8 ? 128.0F : 8.0F), scales, tile);
      if (!format.zero_points) continue;
      zeros[tile] = static_cast<int>(random_() % 16);
      const int64_t row = tile / per_row;
      PutNibble(zero_points, 8 * (row / 8 * per_row + tile % per_row) + row % 8, zeros[tile]);
    }
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t row = i / columns;
      const int64_t tile = row / tile_rows * per_row + i % columns / tile_columns;
      const uint32_t code = fp8 ? random_() % 127 + random_() % 2 * 128 : random_() % 16;
      if (fp8) {
        data[i] = static_cast<std::byte>(code);
      } else {
        PutNibble(data + row * block.RowBytes(columns), i % columns, code);
      }
      values[i] = LoadElement(format.dtype, scales, tile) *
                  (fp8 ? ValueOfE4m3(code) : static_cast<int>(code) - zeros[tile]);
    }
    block.scales = {format.dtype, scales, tile_rows, tile_columns, per_row, zero_points};
  }
  matrix_.blocks.push_back(Matrix{columns, {block}}.Rows(skipped, rows).blocks.front());
  values_.insert(values_.end(), values.begin() + skipped * columns, values.end());
}

void RandomMatrix::AddZeros(int64_t rows) {
  matrix_.blocks.push_back({.rows = rows});
  values_.resize(values_.size() + rows * matrix_.columns);
}

std::vector<double> RandomMatrix::Multiply(std::span<const float> in) const {
  const int64_t columns = matrix_.columns;
  std::vector<double> out;
  for (auto token = in.begin(); token != in.end(); token += columns) {
    for (auto row = values_.begin(); row != values_.end(); row += columns) {
      out.push_back(std::inner_product(row, row + columns, token, 0.0));
    }
  }
  return out;
}

}  // namespace rondo::test
