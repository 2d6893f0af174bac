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

absl::StatusOr<std::byte*> Weights::Reserve(int64_t bytes) {
  ABSL_ASSIGN_OR_RETURN(arrays_.emplace_back(), AllocateDevice<std::byte>(bytes, "weights"));
  return arrays_.back().get();
}

absl::StatusOr<const std::byte*> Weights::Add(const Matrix& matrix, DType dtype,
                                              const Progress& progress) {
  constexpr int64_t kPieceBytes = 16 << 20;
  const int64_t rows = matrix.rows();
  const int64_t row_bytes = matrix.columns * SizeOf(dtype);
  ABSL_ASSIGN_OR_RETURN(std::byte* const copy, Reserve(rows * row_bytes));

  const int64_t piece_rows = std::max<int64_t>(kPieceBytes / row_bytes, 1);
  std::vector<std::byte> converted;
  int64_t start = 0;
  for (const Matrix::Block& block : matrix.blocks) {
    for (int64_t row = 0; row < block.rows; row += piece_rows) {
      const int64_t count = std::min(piece_rows, block.rows - row);
      const bool as_stored =
          block.encoding == Encoding::kFloat && block.dtype == dtype && block.data != nullptr;
      if (!as_stored) {
        converted.resize(count * row_bytes);
        ReadRows(matrix, start + row, count, dtype, converted);
      }
      ABSL_RETURN_IF_ERROR(
          Check(cudaMemcpy(copy + (start + row) * row_bytes,
                           as_stored ? block.data + row * row_bytes : converted.data(),
                           count * row_bytes, cudaMemcpyHostToDevice),
                "copy weights to the GPU"));
      progress(count * row_bytes);
    }
    start += block.rows;
  }
  // The last copy may still be under way, and our streams do not wait for the default one.
  ABSL_RETURN_IF_ERROR(Check(cudaStreamSynchronize(nullptr), "copy weights to the GPU"));
  return copy;
}

int64_t DeviceWeightBytes(const Network& network) {
  const auto& vocabulary = network.vocabulary;
  int64_t bytes = 0;
  int64_t scratch = 0;
  for (const Matrix* matrix : MatricesOf(network)) {
    const int64_t dense = matrix->rows() * matrix->columns * SizeOf(network.dtype);
    const bool widened =
        !matrix->IsQuantized() ||
        (vocabulary && (matrix == &vocabulary->head || matrix == &vocabulary->embedding));
    bytes += widened ? dense : QuantizedWeights::BytesFor(*matrix, network.dtype);
    if (!widened) scratch = std::max(scratch, dense);
  }
  return bytes + scratch;
}

}  // namespace rondo::cuda
