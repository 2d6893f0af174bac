#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/network/predict.h"
#include "server/backend/cuda/handles.h"
#include "server/backend/draws.h"

namespace rondo::cuda {

// One of a run's draws. With no `draws`, a prediction that has no rules.
struct RuledDraw {
  const Draws* draws = nullptr;
  int draw = 0;
  int drawn_since = 0;  // As in LogitRules.
};

// Carries draws' penalties, biases, bans and masks to the device. It has room for those of any
// usual batch. When it is full, it waits for the device to finish with them, and starts again.
class RuleBuffer {
 public:
  explicit RuleBuffer(int vocabulary);

  int64_t bytes() const { return capacity_; }
  absl::Status Allocate();

  // The device must have finished with all that was uploaded.
  void Clear() { used_ = 0; }

  // Waits for the masks of as many of the draws as fit, at least one, and enqueues a copy of their
  // rules. Returns where that will be.
  absl::StatusOr<std::span<const LogitRules>> Upload(std::span<const RuledDraw> draws,
                                                     cudaStream_t stream);

 private:
  // Whether the buffer has room for this draw's lists and mask, plus `draws` LogitRules structs.
  bool HasRoom(const RuledDraw& ruled, size_t draws) const;

  template <typename T>
  std::span<const T> Add(std::span<const T> list);

  int64_t mask_words_;
  int64_t capacity_;
  PinnedArray<std::byte> host_;
  DeviceArray<std::byte> device_;
  int64_t used_ = 0;
};

}  // namespace rondo::cuda
