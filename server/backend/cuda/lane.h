#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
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

  // With a `previous` lane, which must have a TimeComputing, the device holds the work back until
  // that lane's job is over.
  void Start(Work work, Lane* previous = nullptr);

  // How long ago the job's upload was first seen to be over. Nothing before that, or while a
  // previous lane has yet to be polled to its end.
  std::optional<absl::Duration> TimeComputing();

  // Nothing while the job runs. A job that another follows lasts until that one's upload is over,
  // since the upload reads its results.
  std::optional<absl::StatusOr<JobTimes>> Poll();

 private:
  Lane() = default;

  absl::Status Enqueue(const Work& work);
  // These two are also true once the job has failed.
  bool IsEnqueued();
  bool IsUploaded();
  std::optional<absl::StatusOr<JobTimes>> Outcome();

  int device_ = 0;
  Stream high_stream_;
  Stream low_stream_;
  std::array<Event, 4> events_;  // Recorded before the first step, and after each.
  int num_recorded_ = 0;
  int compute_end_ = 0;  // The index of the event after the compute step.
  Lane* previous_ = nullptr;
  Lane* next_ = nullptr;
  std::optional<absl::Time> uploaded_at_;
  absl::Status enqueued_;
  std::future<absl::Status> enqueueing_;
  // Last, since its destructor waits for a task that uses the rest. The thread stays between jobs,
  // because a new thread's first call to CUDA takes a good part of a millisecond.
  std::unique_ptr<TaskPool> worker_ = std::make_unique<TaskPool>("rondo-lane", 1);
};

}  // namespace rondo::cuda
