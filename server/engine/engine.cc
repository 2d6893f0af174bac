#include "server/engine/engine.h"

#include <pthread.h>

#include <algorithm>
#include <utility>
#include <variant>

#include "kernels/round_up.h"
#include "server/engine/clock.h"

namespace rondo {

Engine::Engine(std::unique_ptr<Backend> backend, Options options)
    : options_(std::move(options)),
      backend_(std::move(backend)),
      backend_rings_(backend_->WakeOnCompletion([this] { inbox_.Ring(); })),
      append_staging_(
          backend_->staging().first(RoundUp(options_.limits.staging_bytes, kStagingAlignment))),
      transfer_staging_(
          backend_->staging().subspan(RoundUp(options_.limits.staging_bytes, kStagingAlignment))),
      scheduler_(options_.models, options_.limits, options_.first_epoch),
      thread_([this] { Run(); }) {}

Engine::~Engine() {
  Drain().IgnoreError();
  Post([this](Scheduler&, absl::Time) { quit_ = true; });
  thread_.join();
}

Census Engine::TakeCensus() {
  std::promise<Census> promise;
  std::future<Census> census = promise.get_future();
  Post([promise = std::move(promise)](Scheduler& scheduler, absl::Time) mutable {
    promise.set_value(scheduler.TakeCensus());
  });
  return census.get();
}

absl::Status Engine::Drain() {
  std::promise<absl::Status> promise;
  std::future<absl::Status> drained = promise.get_future();
  Post([this, promise = std::move(promise)](Scheduler& scheduler, absl::Time) mutable {
    scheduler.StopAdmitting();
    drained_ = std::move(promise);
  });
  return drained.get();
}

void Engine::Run() {
  pthread_setname_np(pthread_self(), "rondo-engine");
  std::vector<Task> tasks;
  while (!quit_) {
    WaitForNews();
    // Before the lanes are polled, so that a job which ends after its poll rings for the next turn.
    inbox_.TakeAll(tasks);
    const absl::Time now = MonotonicNow();

    FinishJobs(now);
    for (Task& task : tasks) std::move(task)(scheduler_, now);
    tasks.clear();
    StartJobs(now);

    scheduler_.Expire(now);
    if (drained_ && scheduler_.idle()) std::exchange(drained_, std::nullopt)->set_value(failure_);
  }
}

void Engine::FinishJobs(absl::Time now) {
  for (int lane = 0; lane < options_.limits.lanes; ++lane) {
    if (!scheduler_.lane_busy(lane)) continue;
    const std::optional<absl::StatusOr<JobTimes>> result = backend_->Poll(lane);
    if (!result) continue;
    if (!result->ok() && failure_.ok()) {
      failure_ = result->status();
      options_.on_failure();
    }
    scheduler_.Finish(lane, *result, now);
    --busy_lanes_;
  }
}

void Engine::StartJobs(absl::Time now) {
  for (int lane = 0; lane < options_.limits.lanes; ++lane) {
    if (scheduler_.lane_busy(lane)) continue;
    std::optional<Job> job = scheduler_.Start(lane, now);
    if (!job) return;
    if (const auto* batch = std::get_if<BatchJob>(&*job)) options_.on_batch(*batch);
    backend_->Start(lane, *std::move(job));
    ++busy_lanes_;
  }
}

void Engine::WaitForNews() {
  if (busy_lanes_ > 0 && !backend_rings_) return std::this_thread::yield();
  // The cap keeps an infinite wait within the range of the standard library's clocks.
  inbox_.Wait(std::min(scheduler_.NextExpiry() - MonotonicNow(), absl::Hours(1)));
}

}  // namespace rondo
