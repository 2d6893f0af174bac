// The GPU's layout of one projection of a layer's experts. Quantised weights stay quantised, and
// all weights are in the order in which tensor cores take them, so that every load is wide and
// contiguous.
//
//   band   64 rows of an expert's matrix, as 32 row pairs. One warpgroup multiplies it
//   panel  one step of a band along the columns: 64 of them, or 128 if the weights are quantised
//   slab   32 columns of a panel, which is the depth of two MMAs
//   item   two neighbouring weights of a row, which is one register of an MMA's A operand
//   codes  the weights as they are stored, quantised or not
//
// Panels lie in the order [expert][band][step], and each is
//
//   codes   [slab][vector][128 threads][up to 16 bytes]
//   scales  [group of slabs][group of row pairs][2] words, if the weights are quantised
//
// Thread 4 p + t has row pair p. Its item i < 8 of a slab is at column i / 2 * 8 + 2 t of the
// pair's row i % 2. A pair is the gate's row and the up projection's row of one output, or else two
// neighbouring rows, so a thread can apply the activation alone. Rows past the matrix are zeros.
//
// A word of codes holds two or four quantised items. Words of codes and of scales have the formats
// of quantized_matrix.h, except that with 16-bit activations an FP8 scale is two 16-bit terms.
// Unlike that layout, this one also holds unquantised weights, gives each block one range of bytes
// to read, and lets rows share their scales.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/matrix.h"
#include "kernels/round_up.h"

namespace rondo::cuda {

inline constexpr int kBandPairs = 32;
inline constexpr int kBandThreads = 4 * kBandPairs;
inline constexpr int kSlabColumns = 32;
inline constexpr int kSlabItems = 8;

constexpr int PanelColumns(Encoding encoding) { return encoding == Encoding::kFloat ? 64 : 128; }

// The bytes of a slab that one thread reads.
constexpr int SlabBytes(Encoding encoding, int element_bytes) {
  if (encoding == Encoding::kFloat) return 2 * kSlabItems * element_bytes;
  return encoding == Encoding::kFp8 ? 2 * kSlabItems : kSlabItems;
}

struct PanelLayout {
  // For matrices of one shape. They stay quantised if they share an encoding, and no scale changes
  // within a slab, or in FP8 within a panel. Otherwise they are dequantised to `dtype`.
  static PanelLayout For(std::span<const Matrix* const> matrices, bool gated, DType dtype);

  constexpr int bands() const { return CeilDiv(outputs, gated ? kBandPairs : 2 * kBandPairs); }
  constexpr int steps() const { return CeilDiv(inputs, PanelColumns(encoding)); }
  constexpr int slabs() const { return PanelColumns(encoding) / kSlabColumns; }
  constexpr int code_bytes() const {
    return slabs() * kBandThreads * SlabBytes(encoding, static_cast<int>(SizeOf(dtype)));
  }
  // Where a pair's two scales lie among those of a panel.
  constexpr int ScaleOffset(int slab, int pair) const {
    return ((slab >> slab_shift) * kBandPairs + pair) >> pair_shift << 3;
  }
  constexpr int panel_bytes() const {
    return code_bytes() + (encoding == Encoding::kFloat ? 0 : ScaleOffset(slabs(), 0));
  }
  constexpr int64_t expert_bytes() const { return int64_t{bands()} * steps() * panel_bytes(); }

  DType dtype;
  Encoding encoding;
  bool gated;
  int inputs;
  int outputs;  // Half of the rows, if they are gated.
  // The logarithms, to base 2, of how many slabs and how many row pairs share their scales.
  int slab_shift = 0;
  int pair_shift = 0;
};

// Writes the layout.expert_bytes() of one expert.
void PackPanels(const PanelLayout& layout, const Matrix& matrix, std::span<std::byte> panels);

}  // namespace rondo::cuda
