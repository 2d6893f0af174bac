#include "server/backend/cuda/lane.h"

#include <chrono>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/base/clock.h"

namespace rondo::cuda {

absl::StatusOr<Lane> Lane::Make(int device) {
  Lane lane;
  lane.device_ = device;
  ABSL_ASSIGN_OR_RETURN(lane.high_stream_, MakeStream(Priority::kHigh));
  ABSL_ASSIGN_OR_RETURN(lane.low_stream_, MakeStream(Priority::kLow));
  for (Event& event : lane.events_) {
    ABSL_ASSIGN_OR_RETURN(event, MakeEvent());
  }
  return lane;
}

void Lane::Start(Work work, Lane* previous) {
  previous_ = previous;
  if (previous != nullptr) previous->next_ = this;
  uploaded_at_.reset();
  if (work.enqueue_on_worker) {
    std::packaged_task<absl::Status()> task(
        [this, work = std::move(work)] { return Enqueue(work); });
    enqueueing_ = task.get_future();
    worker_->Post(std::move(task));
  } else {
    enqueued_ = Enqueue(work);
  }
}

absl::Status Lane::Enqueue(const Work& work) {
  ABSL_RETURN_IF_ERROR(Check(cudaSetDevice(device_), "select the GPU"));
  cudaStream_t stream = (work.priority == Priority::kHigh ? high_stream_ : low_stream_).get();
  const auto record = [&] {
    return Check(cudaEventRecord(events_[num_recorded_++].get(), stream), "record an event");
  };
  if (previous_ != nullptr) {
    cudaEvent_t end = previous_->events_[previous_->num_recorded_ - 1].get();
    ABSL_RETURN_IF_ERROR(Check(cudaStreamWaitEvent(stream, end), "wait for a batch"));
  }
  num_recorded_ = compute_end_ = 0;
  ABSL_RETURN_IF_ERROR(record());
  for (const Work::Step* step : {&work.upload, &work.compute, &work.download}) {
    if (!*step) continue;
    if (step == &work.compute) compute_end_ = num_recorded_;
    ABSL_RETURN_IF_ERROR((*step)(stream));
    ABSL_RETURN_IF_ERROR(record());
  }
  return absl::OkStatus();
}

bool Lane::IsEnqueued() {
  if (enqueueing_.valid() &&
      enqueueing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    enqueued_ = enqueueing_.get();
  }
  return !enqueueing_.valid();
}

bool Lane::IsUploaded() {
  if (!uploaded_at_ && IsEnqueued() &&
      (!enqueued_.ok() || cudaEventQuery(events_[compute_end_ - 1].get()) != cudaErrorNotReady)) {
    uploaded_at_ = MonotonicNow();
  }
  return uploaded_at_.has_value();
}

std::optional<absl::Duration> Lane::TimeComputing() {
  if (previous_ != nullptr || !IsUploaded() || !enqueued_.ok()) return std::nullopt;
  return MonotonicNow() - *uploaded_at_;
}

std::optional<absl::StatusOr<JobTimes>> Lane::Poll() {
  if (previous_ != nullptr || !IsEnqueued()) return std::nullopt;
  if (next_ != nullptr && !next_->IsUploaded()) return std::nullopt;
  std::optional<absl::StatusOr<JobTimes>> outcome = Outcome();
  if (outcome && next_ != nullptr) std::exchange(next_, nullptr)->previous_ = nullptr;
  return outcome;
}

std::optional<absl::StatusOr<JobTimes>> Lane::Outcome() {
  if (!enqueued_.ok()) {
    // Part of the job may be running, and the caller is about to take its memory back.
    static_cast<void>(cudaDeviceSynchronize());
    return enqueued_;
  }
  const cudaError_t progress = cudaEventQuery(events_[num_recorded_ - 1].get());
  if (progress == cudaErrorNotReady) return std::nullopt;
  if (progress != cudaSuccess) return Check(progress, "finish a job");

  JobTimes times;
  for (int end = 1; end < num_recorded_; ++end) {
    float milliseconds = 0;
    const cudaError_t error =
        cudaEventElapsedTime(&milliseconds, events_[end - 1].get(), events_[end].get());
    if (error != cudaSuccess) return Check(error, "time a job");
    (end == compute_end_ ? times.kernel : times.copy) += absl::Milliseconds(milliseconds);
  }
  return times;
}

}  // namespace rondo::cuda
