#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "kernels/cuda/network/launch.h"
#include "kernels/network.h"
#include "server/backend/cuda/gemm.h"
#include "server/backend/cuda/handles.h"

namespace rondo::cuda {

// A language model's way from hidden states to predictions. It takes a fixed number at a time, so
// that its logits do not grow with the batch.
class Head {
 public:
  // `weight` is the device's copy of the vocabulary's head.
  Head(const Network& network, const std::byte* weight);

  static int64_t BufferBytes(const Network& network);
  absl::Status Allocate();

  // `predictions` is on the device, and refers to `rows`.
  absl::Status Enqueue(std::span<const Prediction> predictions, const Rows& rows, Gemm& gemm,
                       Queue queue) const;

 private:
  static constexpr int kAtOnce = 256;

  int64_t MostSummaries() const;

  const std::byte* weight_;
  Columns output_;
  int vocabulary_;
  float scale_;
  Rows hidden_;
  Rows logits_;
  DeviceArray<std::byte> memory_;
  DeviceArray<LogitSummary> summaries_;
};

}  // namespace rondo::cuda
