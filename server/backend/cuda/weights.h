#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/network.h"
#include "kernels/operator_view.h"
#include "server/backend/cuda/handles.h"

namespace rondo::cuda {

// Copies learned values to the current device, and owns the copies.
class Weights {
 public:
  using Progress = std::function<void(int64_t bytes)>;

  // Null if there are no values.
  absl::StatusOr<const float*> Add(std::span<const float> values);
  absl::StatusOr<const std::byte*> Add(std::span<const float> values, DType dtype);

  absl::StatusOr<OperatorView> Add(const Operator& op);

  // Dense and row-major.
  absl::StatusOr<const std::byte*> Add(const Matrix& matrix, DType dtype, const Progress& progress);

 private:
  std::vector<DeviceArray<std::byte>> arrays_;
};

}  // namespace rondo::cuda
