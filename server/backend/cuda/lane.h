#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/operator_view.h"
#include "server/backend/backend.h"
#include "server/backend/cuda/batch_plan.h"
#include "server/backend/cuda/handles.h"

namespace rondo::cuda {

// The streams, events and buffers that one job in flight needs. Each method but Poll enqueues a
// job, on an idle lane of the current device.
class Lane {
 public:
  // `pool` must outlive the lane, and `scratch` is a slot for the lane alone.
  static absl::StatusOr<Lane> Make(const BackendOptions& options, float* pool, Slot scratch);

  absl::Status Advance(const OperatorView& op, const BatchJob& job, const BatchPlan& plan);
  // `settle` leaves the state in the scratch slot.
  absl::Status Export(const OperatorView& op, const Segment& settle, std::byte* state);
  absl::Status Import(const OperatorView& op, Slot slot, const std::byte* state);

  // Nothing while the job runs.
  std::optional<absl::StatusOr<JobTimes>> Poll() const;

  Slot scratch() const { return scratch_; }

 private:
  Lane() = default;

  // Enqueues a job's three steps, with an event around each.
  template <typename Upload, typename Compute, typename Download>
  absl::Status Enqueue(const Stream& stream, Upload upload, Compute compute, Download download);

  float* pool_ = nullptr;
  Slot scratch_ = kNoSlot;
  Stream decode_stream_;  // Its blocks overtake those of a prefill on another lane.
  Stream bulk_stream_;
  std::array<Event, 4> marks_;
  PinnedArray<Transfer> transfers_;
  PinnedArray<Segment> host_segments_;
  DeviceArray<Segment> segments_;
  DeviceArray<std::byte> tokens_;  // Inputs, then outputs.
};

}  // namespace rondo::cuda
