#include "server/backend/cuda/weights.h"

#include <algorithm>

#include "absl/status/status_macros.h"

namespace rondo::cuda {

absl::StatusOr<const float*> Weights::Add(std::span<const float> values) {
  ABSL_ASSIGN_OR_RETURN(const std::byte* copy, Add(values, DType::kFp32));
  return reinterpret_cast<const float*>(copy);
}

absl::StatusOr<const std::byte*> Weights::Add(std::span<const float> values, DType dtype) {
  if (values.empty()) return nullptr;
  const Matrix row = {.columns = std::ssize(values),
                      .blocks = {{.rows = 1, .data = std::as_bytes(values).data()}}};
  return Add(row, dtype, [](int64_t) {});
}

absl::StatusOr<OperatorView> Weights::Add(const Operator& op) {
  ABSL_ASSIGN_OR_RETURN(const float* parameters, Add(PackParameters(op)));
  return ViewOf(op.spec, parameters);
}

absl::StatusOr<const std::byte*> Weights::Add(const Matrix& matrix, DType dtype,
                                              const Progress& progress) {
  constexpr int64_t kPieceBytes = 4 << 20;
  const int64_t rows = matrix.rows();
  const int64_t row_bytes = matrix.columns * SizeOf(dtype);
  ABSL_ASSIGN_OR_RETURN(arrays_.emplace_back(),
                        AllocateDevice<std::byte>(rows * row_bytes, "weights"));
  std::byte* copy = arrays_.back().get();

  const int64_t piece_rows = std::clamp<int64_t>(kPieceBytes / row_bytes, 1, rows);
  std::vector<std::byte> piece(piece_rows * row_bytes);
  for (int64_t first = 0; first < rows; first += piece_rows) {
    const int64_t count = std::min(piece_rows, rows - first);
    ReadRows(matrix, first, count, dtype, piece);
    ABSL_RETURN_IF_ERROR(Check(cudaMemcpy(copy + first * row_bytes, piece.data(), count * row_bytes,
                                          cudaMemcpyHostToDevice),
                               "copy weights to the GPU"));
    progress(count * row_bytes);
  }
  // The last copy may still be under way, and our streams do not wait for the default one.
  ABSL_RETURN_IF_ERROR(Check(cudaStreamSynchronize(nullptr), "copy weights to the GPU"));
  return copy;
}

}  // namespace rondo::cuda
