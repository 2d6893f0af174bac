#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/experts/launch.h"
#include "server/backend/cuda/handles.h"
#include "server/backend/cuda/weights.h"
#include "tests/support/random_experts.h"

namespace rondo::test {

// The GPU's kernels for one mixture of experts, from the router's logits on.
class ExpertsRig {
 public:
  // Launches cycle through `copies` of the weights, so that a benchmark finds none in the L2 cache.
  absl::Status Load(const RandomExperts& experts, DType dtype, int copies = 1);

  // Both are dense, and have a row for each token.
  absl::Status SetBatch(std::span<const std::byte> inputs, std::span<const float> logits);

  // Makes the launches add their outputs to `residual`, which is dense, and output its RMS norm.
  absl::Status SetNorm(std::span<const float> residual, std::span<const float> weight,
                       float addend_scale, float epsilon);

  absl::Status Enqueue(const cuda::Gpu& gpu, cudaStream_t stream);
  absl::StatusOr<std::vector<std::byte>> Outputs() const;
  absl::StatusOr<std::vector<float>> Residual() const;

 private:
  cuda::Weights weights_;
  std::vector<cuda::ExpertsLayer> layers_;
  size_t launches_ = 0;
  cuda::ExpertsBatch batch_ = {};
  cuda::DeviceArray<std::byte> rows_;
  cuda::DeviceArray<float> logits_;
  cuda::DeviceArray<float> residual_;
  cuda::DeviceArray<float> norm_weight_;
  cuda::DeviceArray<std::byte> workspace_;
};

}  // namespace rondo::test
