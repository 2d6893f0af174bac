// Quantised weights in a GPU's memory, in the order in which tensor cores take them.
//
// A matrix is cut into units of 8 rows and 128 columns, padded with zeros. All the units of the
// first 128 columns come first, top to bottom, so any run of rows is one range of bytes there.
//
// Lane 4r + t of a warp has 16 pairs of weights in row r of a unit: pair p is the columns 8p + 2t
// and 8p + 2t + 1. Two pairs in turn are what that lane gives to a 16-bit MMA for that row. A unit
// is
//
//   FP8     [2, lanes, 4] words. Word w of half h has pairs 8h + 2w and 8h + 2w + 1, with one code
//           of each in either of its halves: see SpreadFp8
//   4 bits  [lanes, 4] words. Word w has pair 4w + j in nibble j of its two halves
//
// and then [groups, 8 rows] fp32 scales, each for an equal share of the columns. The lowest four
// bits of a 4-bit weight's scale hold its zero point; a scale of 16 bits loses nothing by that.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/matrix.h"
#include "kernels/round_up.h"

namespace rondo::cuda {

struct QuantizedMatrix {
  static constexpr int kUnitRows = 8;
  static constexpr int kUnitColumns = 128;
  static constexpr uint32_t kZeroPointMask = 15;

  constexpr int code_bytes() const { return encoding == Encoding::kFp8 ? 1024 : 512; }
  constexpr int unit_bytes() const { return code_bytes() + groups * kUnitRows * 4; }
  constexpr int units_down() const { return CeilDiv(rows, kUnitRows); }
  constexpr int units_across() const { return CeilDiv(columns, kUnitColumns); }
  constexpr int64_t bytes() const { return int64_t{units_across()} * units_down() * unit_bytes(); }

  // The unit that has this weight.
  constexpr std::byte* UnitOf(int row, int column) const {
    return data + (int64_t{column / kUnitColumns} * units_down() + row / kUnitRows) * unit_bytes();
  }

  std::byte* data = nullptr;
  Encoding encoding = Encoding::kFloat;  // kFloat means that there is no such matrix.
  int rows = 0;
  int columns = 0;
  int groups = 1;  // Scales in each row of a unit: 1, 2, 4, 8 or 16.
  // Whether the decode GEMM can dequantise it in registers. A 4-bit matrix must have at most 4
  // groups. An FP8 matrix must have one, and every scale below kMaxFragmentScale.
  bool has_fragments = false;
};

inline constexpr float kMaxFragmentScale = 128;

// Where an FP8 code lies in its half of a word, for the word's first or second pair. The first is
// where bf16 has the same fields, so a mask is all that it needs. The second fills the gaps, with
// two parts that each need a shift by 4.
constexpr uint32_t SpreadFp8(uint32_t code, int pair) {
  if (pair == 0) return (code & 0x80) << 8 | (code & 0x7F) << 4;
  return (code & 0x80) << 4 | (code & 0x70) << 8 | (code & 0x0F);
}

// Rows in any other format, which replace those of the codes. Qwen3.5, for one, leaves the few rows
// of its gates in bf16. A patch starts at a multiple of 8 rows, and ends at one or at the end.
struct MatrixPatch {
  int first_row = 0;
  int rows = 0;
  const std::byte* data = nullptr;  // Dense and row-major, in the network's dtype.
};

// Fills some rows of a matrix from a block whose pointers are the device's, and aligned.
struct PackWeightsArguments {
  QuantizedMatrix matrix;
  int first_row;
  Matrix::Block block;
  int64_t row_bytes;  // Of the block.
};
cudaError_t LaunchPackWeights(const PackWeightsArguments& arguments, cudaStream_t stream);

// Writes a matrix densely in `dtype`. In 16 bits, one that `has_fragments` gets the values that the
// decode product multiplies by. Any other gets those of ReadRows.
struct WidenWeightsArguments {
  QuantizedMatrix matrix;
  DType dtype;
  std::byte* out;
};
cudaError_t LaunchWidenWeights(const WidenWeightsArguments& arguments, cudaStream_t stream);

}  // namespace rondo::cuda
