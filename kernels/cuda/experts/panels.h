// How the GPU keeps one projection of a layer's experts: as narrow as the checkpoint has it, and in
// the order in which tensor cores take it, so that every load is wide and contiguous.
//
// The order is [expert][band][step]. A band is 64 rows, and a panel is one step of a band:
//
//   codes   [slab][vector][128 threads][up to 16 bytes]      a slab is 32 columns
//   scales  [group of slabs][group of row pairs][2] words    if the weights are quantised
//
// Thread 4 p + t has row pair p. Its item i < 8 of a slab is the two weights at column
// i / 2 * 8 + 2 t of the pair's row i % 2, which is the layout of the A operand of an MMA. A pair
// is a gate's row and up's row of one output, or else two neighbouring rows, so a thread can finish
// its sums alone. Rows past the matrix are zeros.
//
// A word of codes holds two or four items. It and a word of scale have the format of
// quantized_matrix.h, except that for 16-bit activations an FP8 scale is two 16-bit terms. Unlike
// there, unquantised weights have the same order, all that a block reads is one range of bytes, and
// rows share their scales where they can.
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

// A thread's share of a slab.
constexpr int SlabBytes(Encoding encoding, int element_bytes) {
  if (encoding == Encoding::kFloat) return 2 * kSlabItems * element_bytes;
  return encoding == Encoding::kFp8 ? 2 * kSlabItems : kSlabItems;
}

struct PanelLayout {
  // For matrices of one shape. They stay quantised if they share an encoding, and no scale splits
  // a slab, or in FP8 a panel. Otherwise they are widened to `dtype`.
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
