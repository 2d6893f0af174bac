// The CPU's own copy of a matrix, repacked in the order in which a product reads it. Quantised
// weights stay quantised.
//
// The rows are cut into panels, with a row for each lane of kPanelVectors vectors, and a panel's
// columns into chunks. In memory a chunk has an fp32 scale for each row if it is quantised, then a
// byte for each row if it has zero points, and then its units, column by column. A unit is one
// weight, or a word of eight 4-bit ones: the even columns in its lower half, the odd in its upper.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kernels/matrix.h"

namespace rondo::cpu {

inline constexpr int kPanelVectors = 8;
inline constexpr int kMaxChunkColumns = 128;

// The rows of a panel, which depend on the instruction set in use.
int64_t PanelRows();

struct PanelFormat {
  int64_t unit_columns() const { return encoding == Encoding::kInt4 ? 8 : 1; }
  int64_t unit_bytes() const;
  // These two count one row's bytes in a chunk.
  int64_t header_bytes() const { return encoding == Encoding::kFloat ? 0 : 4 + has_zero_points; }
  int64_t chunk_bytes() const {
    return header_bytes() + chunk_columns / unit_columns() * unit_bytes();
  }
  bool operator==(const PanelFormat&) const = default;

  Encoding encoding = Encoding::kFloat;
  DType dtype = DType::kFp32;                // Of kFloat.
  int64_t chunk_columns = kMaxChunkColumns;  // A panel's last chunk may be narrower.
  bool has_zero_points = false;
};

struct Panel {
  PanelFormat format;
  int64_t first_row;
  int64_t rows;  // The lanes after these hold zeros.
  std::byte* data;
};

// Immutable, so any thread may read it. It keeps no pointer into the checkpoint's files.
class PackedMatrix {
 public:
  // Calls task(0) to task(tasks - 1), on any threads, and waits for them.
  using ForEach = std::function<void(int64_t tasks, const std::function<void(int64_t)>& task)>;

  // For a network of `dtype`, to which floats are rounded.
  PackedMatrix(const Matrix& matrix, DType dtype, const ForEach& for_each);

  // The memory that it would take.
  static int64_t BytesFor(const Matrix& matrix, DType dtype);

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  DType dtype() const { return dtype_; }
  std::span<const Panel> panels() const { return panels_; }

  void ReadRow(int64_t row, std::span<float> values) const;

 private:
  struct Free {
    void operator()(std::byte* memory) const;
  };

  int64_t rows_;
  int64_t columns_;
  DType dtype_;
  std::vector<Panel> panels_;
  std::unique_ptr<std::byte, Free> memory_;
};

}  // namespace rondo::cpu
