#include "kernels/cuda/experts/panels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/cuda/quantized_matrix.h"

namespace rondo::cuda {
namespace {

constexpr int kWarpPairShift = 3;  // A warp has 8 row pairs.

bool ScalesFitFragments(const Matrix::Block& block, int64_t columns) {
  const Scales& scales = block.scales;
  for (int64_t row = 0; row < block.rows;) {
    for (int64_t column = 0; column < columns; column += scales.tile_columns) {
      if (std::abs(scales.ScaleAt(row, column)) >= kMaxFragmentScale) return false;
    }
    row += scales.tile_rows - (scales.first_row + row) % scales.tile_rows;
  }
  return true;
}

// For 16-bit activations, the scale is split as FragmentWidener::SetTerms takes it.
uint32_t Fp8ScaleWord(float scale, DType dtype) {
  if (dtype == DType::kFp32) return std::bit_cast<uint32_t>(scale);
  scale *= dtype == DType::kFp16 ? 0x1p8F : 0x1p120F;
  std::array<std::byte, sizeof(uint32_t)> terms;
  StoreElement(dtype, scale, terms.data(), 0);
  StoreElement(dtype, scale - LoadElement(dtype, terms.data(), 0), terms.data(), 1);
  return std::bit_cast<uint32_t>(terms);
}

// Packs one band at a time. It holds each row as a Matrix of its own, for its scales, and the rows'
// codes padded to whole panels.
class Band {
 public:
  explicit Band(const PanelLayout& layout)
      : layout_(layout),
        slab_bytes_(2 * SlabBytes(layout.encoding, static_cast<int>(SizeOf(layout.dtype)))),
        row_bytes_(int64_t{layout.steps()} * layout.slabs() * slab_bytes_),
        codes_(row_bytes_ * 2 * kBandPairs) {}

  void Read(const Matrix& matrix, int band) {
    for (int i = 0; i < 2 * kBandPairs; ++i) {
      const int output = layout_.gated ? band * kBandPairs + i / 2 : band * 2 * kBandPairs + i;
      const int row = output + (layout_.gated ? i % 2 * layout_.outputs : 0);
      rows_[i] = matrix.Rows(row, output < layout_.outputs ? 1 : 0);
      const std::span codes = std::span(codes_).subspan(i * row_bytes_, row_bytes_);
      if (rows_[i].blocks.empty()) {
        std::ranges::fill(codes, std::byte{0});
      } else if (layout_.encoding == Encoding::kFloat) {
        ReadRows(rows_[i], 0, 1, layout_.dtype, codes);
      } else {
        const Matrix::Block& block = rows_[i].blocks.front();
        std::copy_n(block.data, block.RowBytes(matrix.columns), codes.begin());
      }
    }
  }

  void WritePanel(int step, std::byte* panel) const {
    for (int slab = 0; slab < layout_.slabs(); ++slab) {
      const int64_t index = int64_t{step} * layout_.slabs() + slab;
      const std::byte* from = codes_.data() + index * slab_bytes_;
      std::byte* to = panel + int64_t{slab} * slab_bytes_ * 2 * kBandPairs;
      if (layout_.encoding == Encoding::kInt4) {
        WriteCodes<4>(from, to);
      } else if (layout_.encoding == Encoding::kFp8) {
        WriteCodes<8>(from, to);
      } else {
        layout_.dtype == DType::kFp32 ? WriteFloats<8>(from, to) : WriteFloats<4>(from, to);
      }
      if (layout_.encoding != Encoding::kFloat && slab % (1 << layout_.slab_shift) == 0) {
        WriteScales(slab, index * kSlabColumns, panel + layout_.code_bytes());
      }
    }
  }

 private:
  const std::byte* ItemOf(const std::byte* slab, int thread, int item, int64_t item_bytes) const {
    return slab + (thread / 4 * 2 + item % 2) * row_bytes_ +
           (item / 2 * 4 + thread % 4) * item_bytes;
  }

  template <int ItemBytes>
  void WriteFloats(const std::byte* from, std::byte* to) const {
    constexpr int kVectorItems = 16 / ItemBytes;
    for (int first = 0; first < kSlabItems; first += kVectorItems) {
      for (int thread = 0; thread < kBandThreads; ++thread) {
        for (int item = first; item < first + kVectorItems; ++item, to += ItemBytes) {
          std::memcpy(to, ItemOf(from, thread, item, ItemBytes), ItemBytes);
        }
      }
    }
  }

  // An item's two codes go to the two halves of a word.
  template <int Bits>
  void WriteCodes(const std::byte* from, std::byte* to) const {
    constexpr int kWordItems = 16 / Bits;
    for (int thread = 0; thread < kBandThreads; ++thread) {
      for (int first = 0; first < kSlabItems; first += kWordItems, to += sizeof(uint32_t)) {
        uint32_t word = 0;
        for (int i = 0; i < kWordItems; ++i) {
          const std::byte* item = ItemOf(from, thread, first + i, Bits / 4);
          const auto low = std::to_integer<uint32_t>(item[0]);
          if constexpr (Bits == 8) {
            word |= SpreadFp8(low, i) | SpreadFp8(std::to_integer<uint32_t>(item[1]), i) << 16;
          } else {
            word |= ((low & 15) | low >> 4 << 16) << 4 * i;
          }
        }
        std::memcpy(to, &word, sizeof(word));
      }
    }
  }

  uint32_t ScaleWord(const Matrix& row, int64_t column) const {
    if (row.blocks.empty() || column >= row.columns) return 0;
    const Scales& scales = row.blocks.front().scales;
    const float scale = scales.ScaleAt(0, column);
    if (layout_.encoding == Encoding::kFp8) return Fp8ScaleWord(scale, layout_.dtype);
    const auto bits = std::bit_cast<uint32_t>(scale);
    return ((bits + 8) & ~QuantizedMatrix::kZeroPointMask) | scales.ZeroPointAt(0, column);
  }

  void WriteScales(int slab, int64_t column, std::byte* scales) const {
    for (int pair = 0; pair < kBandPairs; pair += 1 << layout_.pair_shift) {
      const Matrix* rows = &rows_[size_t{2} * pair];
      const uint32_t words[] = {ScaleWord(rows[0], column), ScaleWord(rows[1], column)};
      std::memcpy(scales + layout_.ScaleOffset(slab, pair), words, sizeof(words));
    }
  }

  const PanelLayout& layout_;
  const int slab_bytes_;  // Of one row.
  const int64_t row_bytes_;
  std::vector<std::byte> codes_;
  std::array<Matrix, size_t{2} * kBandPairs> rows_;
};

}  // namespace

PanelLayout PanelLayout::For(std::span<const Matrix* const> matrices, bool gated, DType dtype) {
  constexpr int kWarpRows = 2 << kWarpPairShift;
  const Matrix& first = *matrices.front();
  const PanelLayout widened = {.dtype = dtype,
                               .encoding = Encoding::kFloat,
                               .gated = gated,
                               .inputs = static_cast<int>(first.columns),
                               .outputs = static_cast<int>(first.rows() / (gated ? 2 : 1))};
  PanelLayout layout = widened;
  layout.encoding = first.blocks.front().encoding;
  if (layout.encoding == Encoding::kFloat) return widened;
  layout.slab_shift = std::countr_zero<unsigned>(layout.slabs());
  layout.pair_shift = layout.outputs % kWarpRows == 0 ? kWarpPairShift : 0;
  for (const Matrix* matrix : matrices) {
    for (const Matrix::Block& block : matrix->blocks) {
      if (block.encoding != layout.encoding) return widened;
      if (block.encoding == Encoding::kFp8 && !ScalesFitFragments(block, layout.inputs)) {
        return widened;
      }
      const Scales& scales = block.scales;
      if (scales.tile_columns < layout.inputs) {
        const int unit =
            block.encoding == Encoding::kFp8 ? PanelColumns(block.encoding) : kSlabColumns;
        if (scales.tile_columns % unit != 0) return widened;
        const auto slabs = static_cast<uint64_t>(scales.tile_columns / kSlabColumns);
        layout.slab_shift = std::min(layout.slab_shift, std::countr_zero(slabs));
      }
      if ((block.rows | scales.tile_rows | scales.first_row) % kWarpRows != 0)
        layout.pair_shift = 0;
    }
  }
  return layout;
}

void PackPanels(const PanelLayout& layout, const Matrix& matrix, std::span<std::byte> panels) {
  Band band(layout);
  std::byte* panel = panels.data();
  for (int index = 0; index < layout.bands(); ++index) {
    band.Read(matrix, index);
    for (int step = 0; step < layout.steps(); ++step, panel += layout.panel_bytes()) {
      band.WritePanel(step, panel);
    }
  }
}

}  // namespace rondo::cuda
