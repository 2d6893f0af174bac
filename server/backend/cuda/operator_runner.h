#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "kernels/operator_view.h"
#include "server/backend/backend.h"
#include "server/backend/cuda/batch_plan.h"
#include "server/backend/cuda/handles.h"
#include "server/backend/cuda/lane.h"
#include "server/backend/cuda/mirror.h"

namespace rondo::cuda {

// The buffers in which one lane runs the batches of any operator.
class OperatorRunner {
 public:
  // `workspace` is the lane's own. A run whose input is in `device_staging` has its output on the
  // device too.
  OperatorRunner(float* pool, Slot workspace, std::span<const std::byte> device_staging)
      : pool_(pool), workspace_(workspace), device_staging_(device_staging) {}

  absl::Status Allocate(const BackendOptions& options);

  // `op` must outlive the work.
  Work Advance(const OperatorView& op, const BatchJob& job, BatchPlan plan);

  // The copy of each run's output in that work. Empty if the kernel writes straight to the outputs.
  std::span<const Transfer> downloads() const { return downloads_; }

 private:
  // Whether the inputs and outputs are already on the device, aligned and end to end.
  bool CanRunInPlace(const OperatorView& op, std::span<const TokenRun> runs) const;

  float* pool_;
  Slot workspace_;
  std::span<const std::byte> device_staging_;
  PinnedArray<Transfer> transfers_;
  std::span<const Transfer> downloads_;
  Mirror<Segment> segments_;
  DeviceArray<std::byte> tokens_;  // Inputs, then outputs.
};

}  // namespace rondo::cuda
