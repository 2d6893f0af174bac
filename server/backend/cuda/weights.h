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
#include "server/backend/cuda/quantized_weights.h"

namespace rondo::cuda {

// Copies learned values to the current device, and owns the copies.
class Weights {
 public:
  using Progress = std::function<void(int64_t bytes)>;

  // Null if there are no values.
  absl::StatusOr<const float*> Add(std::span<const float> values);
  absl::StatusOr<const std::byte*> Add(std::span<const float> values, DType dtype);

  absl::StatusOr<OperatorView> Add(const Operator& op);

  // Memory that the caller fills.
  absl::StatusOr<std::byte*> Reserve(int64_t bytes);

  // Dense and row-major, even if it is quantised.
  absl::StatusOr<const std::byte*> Add(const Matrix& matrix, DType dtype, const Progress& progress);

  QuantizedWeights& quantized() { return quantized_; }

 private:
  QuantizedWeights quantized_;
  std::vector<DeviceArray<std::byte>> arrays_;
};

// The device memory that a network's matrices take, with the scratch for dequantising one.
int64_t DeviceWeightBytes(const Network& network);

}  // namespace rondo::cuda
