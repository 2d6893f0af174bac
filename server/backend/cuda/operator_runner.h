#pragma once

#include <cstddef>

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
  // `workspace` is the lane's own.
  OperatorRunner(float* pool, Slot workspace) : pool_(pool), workspace_(workspace) {}

  absl::Status Allocate(const BackendOptions& options);

  // `op` must outlive the work.
  Work Advance(const OperatorView& op, const BatchJob& job, BatchPlan plan);

 private:
  float* pool_;
  Slot workspace_;
  PinnedArray<Transfer> transfers_;
  Mirror<Segment> segments_;
  DeviceArray<std::byte> tokens_;  // Inputs, then outputs.
};

}  // namespace rondo::cuda
