// Loads quantised matrices onto a GPU, where they stay quantised.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/quantized_matrix.h"
#include "kernels/matrix.h"
#include "server/backend/cuda/handles.h"

namespace rondo::cuda {

// A matrix of which some rows, and usually all, are quantised in one format.
struct DeviceMatrix {
  QuantizedMatrix codes;
  std::vector<MatrixPatch> patches;
};

// Copies quantised matrices to the current device, and owns the copies.
class QuantizedWeights {
 public:
  // The shape that Add would give a matrix, with no data. Requires one that IsQuantized.
  static DeviceMatrix Plan(const Matrix& matrix);
  // The device's memory that a matrix takes: by Add if it IsQuantized, and otherwise dense.
  static int64_t BytesFor(const Matrix& matrix, DType dtype);

  // Reports the matrix's WeightBytes to `progress`, a block at a time.
  absl::StatusOr<DeviceMatrix> Add(const Matrix& matrix, DType dtype,
                                   const std::function<void(int64_t)>& progress);

  // Room to dequantise any one of the matrices. Add may reallocate it, so do not keep the pointer
  // until the last has been added.
  std::byte* scratch() const { return scratch_.get(); }

 private:
  DeviceArray<std::byte> scratch_;
  int64_t scratch_bytes_ = 0;
  std::vector<DeviceArray<std::byte>> arrays_;
};

}  // namespace rondo::cuda
