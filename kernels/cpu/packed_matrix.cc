#include "kernels/cpu/packed_matrix.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <numeric>

#include "kernels/cpu/vectors.h"
#include "kernels/round_up.h"

namespace rondo::cpu {
namespace {

constexpr std::align_val_t kPageAlignment{4096};

PanelFormat FormatOf(const Matrix::Block& block, DType dtype) {
  if (block.encoding == Encoding::kFloat) {
    return {.dtype = dtype == DType::kFp32 ? block.dtype : dtype};
  }
  const Scales& scales = block.scales;
  return {.encoding = block.encoding,
          .chunk_columns = scales.per_row == 1 ? kMaxChunkColumns
                                               : std::gcd(scales.tile_columns, kMaxChunkColumns),
          .has_zero_points = scales.zero_points != nullptr};
}

int64_t PanelBytes(const PanelFormat& format, int64_t columns) {
  return PanelRows() * (CeilDiv(columns, format.chunk_columns) * format.header_bytes() +
                        CeilDiv(columns, format.unit_columns()) * format.unit_bytes());
}

// A panel ends early where the format changes. Rows of zeros fit any format.
std::vector<Panel> CutIntoPanels(const Matrix& matrix, DType dtype) {
  const int64_t lanes = PanelRows();
  std::vector<Panel> panels;
  int64_t row = 0;
  for (const Matrix::Block& block : matrix.blocks) {
    const PanelFormat format =
        block.data == nullptr && !panels.empty() ? panels.back().format : FormatOf(block, dtype);
    for (const int64_t end = row + block.rows; row < end;) {
      if (panels.empty() || panels.back().rows == lanes || panels.back().format != format) {
        panels.push_back({.format = format, .first_row = row, .rows = 0, .data = nullptr});
      }
      const int64_t count = std::min(end - row, lanes - panels.back().rows);
      panels.back().rows += count;
      row += count;
    }
  }
  return panels;
}

// Where one row of a panel has its part of a chunk.
struct RowOfChunk {
  RowOfChunk(const Panel& panel, int64_t lane, int64_t first_column) {
    const PanelFormat& format = panel.format;
    const int64_t lanes = PanelRows();
    std::byte* chunk =
        panel.data + first_column / format.chunk_columns * format.chunk_bytes() * lanes;
    scale = chunk + lane * sizeof(float);
    zero_point = chunk + lanes * sizeof(float) + lane;
    units = chunk + lanes * format.header_bytes() + lane * format.unit_bytes();
    stride = lanes * format.unit_bytes();
  }

  std::byte* scale;
  std::byte* zero_point;
  std::byte* units;
  int64_t stride;  // From one unit to the next.
};

// From nibbles in the order 01234567 to 02461357.
uint32_t EvenNibblesFirst(uint32_t word) {
  word = (word & 0xF00FF00F) | ((word & 0x0F000F00) >> 4) | ((word & 0x00F000F0) << 4);
  return (word & 0xFF0000FF) | ((word & 0x00FF0000) >> 8) | ((word & 0x0000FF00) << 8);
}

template <typename Unit, typename Change = std::identity>
void Scatter(const std::byte* from, int64_t units, RowOfChunk to, Change change = {}) {
  for (int64_t i = 0; i < units; ++i) {
    Unit unit = 0;
    std::memcpy(&unit, from + i * sizeof(unit), sizeof(unit));
    unit = change(unit);
    std::memcpy(to.units + i * to.stride, &unit, sizeof(unit));
  }
}

// Packs a chunk's columns of one row of the block.
void PackRow(const Matrix::Block& block, int64_t row, int64_t columns, int64_t first_column,
             const PanelFormat& format, const RowOfChunk& to) {
  const int64_t count = std::min(format.chunk_columns, columns - first_column);
  const std::byte* from = block.data + row * block.RowBytes(columns) + block.RowBytes(first_column);
  if (format.encoding == Encoding::kFloat) {
    std::byte rounded[kMaxChunkColumns * sizeof(float)];
    if (block.dtype != format.dtype) {
      float values[kMaxChunkColumns];
      Widen(block.dtype, from, std::span(values, count));
      Narrow(format.dtype, std::span(values, count), rounded);
      from = rounded;
    }
    return format.dtype == DType::kFp32 ? Scatter<uint32_t>(from, count, to)
                                        : Scatter<uint16_t>(from, count, to);
  }
  const float scale = block.scales.ScaleAt(row, first_column);
  std::memcpy(to.scale, &scale, sizeof(scale));
  if (format.has_zero_points) {
    *to.zero_point = static_cast<std::byte>(block.scales.ZeroPointAt(row, first_column));
  }
  if (format.encoding == Encoding::kFp8) return Scatter<uint8_t>(from, count, to);
  Scatter<uint32_t>(from, CeilDiv(count, 8), to, [](uint32_t x) { return EvenNibblesFirst(x); });
}

void Pack(const Matrix& rows, const Panel& panel) {
  std::fill_n(panel.data, PanelBytes(panel.format, rows.columns), std::byte{0});
  for (int64_t column = 0; column < rows.columns; column += panel.format.chunk_columns) {
    int64_t lane = 0;
    for (const Matrix::Block& block : rows.blocks) {
      for (int64_t row = 0; row < block.rows && block.data != nullptr; ++row) {
        PackRow(block, row, rows.columns, column, panel.format, {panel, lane + row, column});
      }
      lane += block.rows;
    }
  }
}

float WeightAt(const PanelFormat& format, const RowOfChunk& from, int64_t column) {
  const std::byte* unit = from.units + column / format.unit_columns() * from.stride;
  if (format.encoding == Encoding::kFloat) return LoadElement(format.dtype, unit, 0);
  const float scale = LoadElement(DType::kFp32, from.scale, 0);
  if (format.encoding == Encoding::kFp8) return scale * WidenFp8(std::to_integer<uint8_t>(*unit));
  uint32_t word = 0;
  std::memcpy(&word, unit, sizeof(word));
  const auto nibble = static_cast<int>((word >> (column % 2 * 16 + column % 8 / 2 * 4)) & 15);
  const int zero =
      format.has_zero_points ? std::to_integer<int>(*from.zero_point) : kDefaultZeroPoint;
  return scale * static_cast<float>(nibble - zero);
}

}  // namespace

int64_t PanelRows() { return int64_t{kPanelVectors} * FloatLanes(); }

int64_t PanelFormat::unit_bytes() const {
  if (encoding == Encoding::kFloat) return SizeOf(dtype);
  return encoding == Encoding::kFp8 ? 1 : 4;
}

void PackedMatrix::Free::operator()(std::byte* memory) const {
  ::operator delete(memory, kPageAlignment);
}

int64_t PackedMatrix::BytesFor(const Matrix& matrix, DType dtype) {
  int64_t bytes = 0;
  for (const Panel& panel : CutIntoPanels(matrix, dtype)) {
    bytes += PanelBytes(panel.format, matrix.columns);
  }
  return bytes;
}

PackedMatrix::PackedMatrix(const Matrix& matrix, DType dtype, const ForEach& for_each)
    : rows_(matrix.rows()),
      columns_(matrix.columns),
      dtype_(dtype),
      panels_(CutIntoPanels(matrix, dtype)) {
  const int64_t bytes = BytesFor(matrix, dtype);
  memory_.reset(static_cast<std::byte*>(::operator new(bytes, kPageAlignment)));
  // Every decode reads all of it, and small pages would miss the TLB. It is only advice.
  madvise(memory_.get(), bytes, MADV_HUGEPAGE);
  std::byte* next = memory_.get();
  for (Panel& panel : panels_) {
    panel.data = next;
    next += PanelBytes(panel.format, columns_);
  }
  for_each(std::ssize(panels_), [&](int64_t index) {
    const Panel& panel = panels_[index];
    Pack(matrix.Rows(panel.first_row, panel.rows), panel);
  });
}

void PackedMatrix::ReadRow(int64_t row, std::span<float> values) const {
  const Panel& panel = *std::prev(std::ranges::upper_bound(panels_, row, {}, &Panel::first_row));
  for (int64_t first = 0; first < columns_; first += panel.format.chunk_columns) {
    const RowOfChunk from(panel, row - panel.first_row, first);
    const int64_t count = std::min(panel.format.chunk_columns, columns_ - first);
    for (int64_t i = 0; i < count; ++i) values[first + i] = WeightAt(panel.format, from, i);
  }
}

}  // namespace rondo::cpu
