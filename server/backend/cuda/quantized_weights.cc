#include "server/backend/cuda/quantized_weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string_view>

#include "absl/status/status_macros.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kMaxFragmentGroups = 4;
constexpr std::string_view kCopyingCodes = "copy quantised weights to the GPU";

int GroupsOf(const Scales& scales) {
  constexpr int kColumns = QuantizedMatrix::kUnitColumns;
  return scales.per_row == 1 ? 1 : kColumns / std::gcd(kColumns, scales.tile_columns);
}

bool FitsFragments(const Matrix::Block& block) {
  if (block.encoding == Encoding::kFloat) return true;
  const Scales& scales = block.scales;
  if (block.encoding == Encoding::kInt4) return GroupsOf(scales) <= kMaxFragmentGroups;
  if (GroupsOf(scales) > 1) return false;
  const int64_t end = CeilDiv(scales.first_row + block.rows, scales.tile_rows) * scales.per_row;
  for (int64_t i = scales.first_row / scales.tile_rows * scales.per_row; i < end; ++i) {
    if (std::abs(LoadElement(scales.dtype, scales.data, i)) >= kMaxFragmentScale) return false;
  }
  return true;
}

// A device buffer that is reused for one range of a checkpoint after another.
class UploadBuffer {
 public:
  // The copy follows the default stream's kernels, which may still be reading the last range.
  absl::StatusOr<const std::byte*> Copy(const std::byte* data, int64_t bytes) {
    if (bytes > capacity_) {
      ABSL_ASSIGN_OR_RETURN(memory_, AllocateDevice<std::byte>(bytes, "weights"));
      capacity_ = bytes;
    }
    ABSL_RETURN_IF_ERROR(
        Check(cudaMemcpy(memory_.get(), data, bytes, cudaMemcpyDefault), kCopyingCodes));
    return memory_.get();
  }

 private:
  DeviceArray<std::byte> memory_;
  int64_t capacity_ = 0;
};

// Copies blocks to the device as they are stored, and packs them there.
class CodePacker {
 public:
  absl::Status Pack(Matrix::Block block, int64_t first_row, const QuantizedMatrix& matrix) {
    // Uploads only the block's own scales. A word packs the zero points of 8 rows of tiles, so the
    // range starts at a multiple of 8 of them.
    Scales& scales = block.scales;
    const int64_t skipped_words = scales.first_row / scales.tile_rows / 8 * scales.per_row;
    scales.first_row %= 8 * scales.tile_rows;
    const int64_t tiles_down = CeilDiv(scales.first_row + block.rows, scales.tile_rows);
    const int64_t size = SizeOf(scales.dtype);
    ABSL_ASSIGN_OR_RETURN(scales.data, scales_.Copy(scales.data + 8 * skipped_words * size,
                                                    tiles_down * scales.per_row * size));
    if (scales.zero_points != nullptr) {
      ABSL_ASSIGN_OR_RETURN(scales.zero_points,
                            zero_points_.Copy(scales.zero_points + 4 * skipped_words,
                                              4 * CeilDiv(tiles_down, 8) * scales.per_row));
    }
    const int64_t row_bytes = block.RowBytes(matrix.columns);
    ABSL_ASSIGN_OR_RETURN(block.data, codes_.Copy(block.data, block.rows * row_bytes));
    return Check(
        LaunchPackWeights({matrix, static_cast<int>(first_row), block, row_bytes}, nullptr),
        kCopyingCodes);
  }

 private:
  UploadBuffer codes_;
  UploadBuffer scales_;
  UploadBuffer zero_points_;
};

int64_t PatchBytes(const DeviceMatrix& matrix, const MatrixPatch& patch, DType dtype) {
  return int64_t{patch.rows} * matrix.codes.columns * SizeOf(dtype);
}

int64_t AllBytes(const DeviceMatrix& matrix, DType dtype) {
  int64_t bytes = matrix.codes.bytes();
  for (const MatrixPatch& patch : matrix.patches) bytes += PatchBytes(matrix, patch, dtype);
  return bytes;
}

}  // namespace

DeviceMatrix QuantizedWeights::Plan(const Matrix& matrix) {
  constexpr int kUnitRows = QuantizedMatrix::kUnitRows;
  DeviceMatrix plan = {.codes = {.rows = static_cast<int>(matrix.rows()),
                                 .columns = static_cast<int>(matrix.columns)}};
  QuantizedMatrix& codes = plan.codes;
  int64_t fp8_lead = 0;  // FP8 rows minus 4-bit rows. The rarer encoding becomes patches.
  for (const Matrix::Block& block : matrix.blocks) {
    if (block.encoding == Encoding::kFp8) fp8_lead += block.rows;
    if (block.encoding == Encoding::kInt4) fp8_lead -= block.rows;
  }
  codes.encoding = fp8_lead >= 0 ? Encoding::kFp8 : Encoding::kInt4;

  int end = 0;
  for (const Matrix::Block& block : matrix.blocks) {
    const int first = end / kUnitRows * kUnitRows;
    end += static_cast<int>(block.rows);
    if (block.encoding == codes.encoding) {
      codes.groups = std::max(codes.groups, GroupsOf(block.scales));
    } else if (block.data != nullptr) {
      if (plan.patches.empty() ||
          plan.patches.back().first_row + plan.patches.back().rows < first) {
        plan.patches.push_back({.first_row = first});
      }
      MatrixPatch& patch = plan.patches.back();
      patch.rows = std::min(RoundUp(end, kUnitRows), codes.rows) - patch.first_row;
    }
  }
  codes.has_fragments = std::ranges::all_of(matrix.blocks, FitsFragments);
  return plan;
}

int64_t QuantizedWeights::BytesFor(const Matrix& matrix, DType dtype) {
  return matrix.IsQuantized() ? AllBytes(Plan(matrix), dtype) : WeightBytes(matrix, dtype);
}

absl::StatusOr<DeviceMatrix> QuantizedWeights::Add(const Matrix& matrix, DType dtype,
                                                   const std::function<void(int64_t)>& progress) {
  if (const int64_t dense = matrix.rows() * matrix.columns * SizeOf(dtype);
      dense > scratch_bytes_) {
    scratch_.reset();
    ABSL_ASSIGN_OR_RETURN(scratch_, AllocateDevice<std::byte>(dense, "widened weights"));
    scratch_bytes_ = dense;
  }
  DeviceMatrix copy = Plan(matrix);
  ABSL_ASSIGN_OR_RETURN(arrays_.emplace_back(),
                        AllocateDevice<std::byte>(AllBytes(copy, dtype), "weights"));
  copy.codes.data = arrays_.back().get();
  ABSL_RETURN_IF_ERROR(Check(cudaMemset(copy.codes.data, 0, copy.codes.bytes()), kCopyingCodes));

  CodePacker packer;
  int64_t row = 0;
  for (const Matrix::Block& block : matrix.blocks) {
    if (block.encoding == copy.codes.encoding) {
      ABSL_RETURN_IF_ERROR(packer.Pack(block, row, copy.codes));
    }
    row += block.rows;
    progress(WeightBytes({matrix.columns, {block}}, dtype));
  }

  std::byte* next = copy.codes.data + copy.codes.bytes();
  for (MatrixPatch& patch : copy.patches) {
    std::vector<std::byte> dense(PatchBytes(copy, patch, dtype));
    ReadRows(matrix, patch.first_row, patch.rows, dtype, dense);
    ABSL_RETURN_IF_ERROR(
        Check(cudaMemcpy(next, dense.data(), dense.size(), cudaMemcpyDefault), kCopyingCodes));
    patch.data = next;
    next += dense.size();
  }
  // Our streams do not wait for the default one.
  ABSL_RETURN_IF_ERROR(Check(cudaStreamSynchronize(nullptr), kCopyingCodes));
  return copy;
}

}  // namespace rondo::cuda
