#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "server/backend/backend.h"
#include "server/backend/cuda/handles.h"
#include "server/base/task_pool.h"

namespace rondo::cuda {

// A job that has been planned, as three steps to put on a stream. Any of them may be empty.
struct Work {
  using Step = std::function<absl::Status(cudaStream_t)>;

  // More calls to CUDA than this take longer than handing them to another thread.
  static constexpr size_t kMaxInlineCalls = 32;

  Priority priority = Priority::kLow;  // Or kHigh.
  // Set it if enqueueing makes many calls or may block, so that it does not hold up the engine.
  bool enqueue_on_worker = false;
  Step upload;
  Step compute;
  Step download;
};

// Runs one job at a time on a device, and times it. It must not move once it has been started.
class Lane {
 public:
  static absl::StatusOr<Lane> Make(int device);

  void Start(Work work);

  // Nothing while the job runs.
  std::optional<absl::StatusOr<JobTimes>> Poll();

 private:
  Lane() = default;

  absl::Status Enqueue(const Work& work);

  int device_ = 0;
  Stream high_stream_;
  Stream low_stream_;
  std::array<Event, 4> events_;  // Recorded before the first step, and after each.
  int num_recorded_ = 0;
  int compute_end_ = 0;  // The index of the event after the compute step.
  absl::Status enqueued_;
  std::future<absl::Status> enqueueing_;
  // Last, since its destructor waits for a task that uses the rest. The thread stays between jobs,
  // because a new thread's first call to CUDA takes a good part of a millisecond.
  std::unique_ptr<TaskPool> worker_ = std::make_unique<TaskPool>("rondo-lane", 1);
};

}  // namespace rondo::cuda
