#pragma once

#include <mutex>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "kernels/cuda/launch.h"
#include "server/backend/cuda/handles.h"
#include "server/backend/cuda/lane.h"

namespace rondo::cuda {

// NVIDIA's bug 5807900: before toolkit 13.2, cublasLtMatmul can give wrong results on these GPUs
// while another kernel uses tensor memory. None of Rondo's own kernels does, so it is enough that
// no two networks run at once.
constexpr bool ProductsMustNotOverlap(const Gpu& gpu) {
  return gpu.compute_capability >= 100 && gpu.compute_capability < 120;
}

// Makes the compute steps of several lanes run on the device one after another.
class Turnstile {
 public:
  absl::Status Allocate() {
    ABSL_ASSIGN_OR_RETURN(last_step_, MakeEvent());
    return absl::OkStatus();
  }

  // The turnstile must outlive the work.
  void AddTo(Work& work) {
    work.enqueue_on_worker = true;  // It may wait while another lane enqueues a whole prefill.
    work.compute = [this, compute = std::move(work.compute)](cudaStream_t stream) -> absl::Status {
      const std::lock_guard lock(mutex_);
      ABSL_RETURN_IF_ERROR(Check(cudaStreamWaitEvent(stream, last_step_.get()), "wait for a turn"));
      ABSL_RETURN_IF_ERROR(compute(stream));
      return Check(cudaEventRecord(last_step_.get(), stream), "record an event");
    };
  }

 private:
  std::mutex mutex_;
  Event last_step_;  // Marks the end of the step that was enqueued last.
};

}  // namespace rondo::cuda
