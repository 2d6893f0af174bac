#include "server/engine/engine.h"

#include <pthread.h>

#include <algorithm>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "kernels/round_up.h"
#include "server/base/clock.h"

namespace rondo {

namespace {

// How long the engine spins after its last work. Waking a thread takes longer than a decode on a
// GPU, and a client's next request is seldom far behind.
constexpr absl::Duration kSpinTime = absl::Milliseconds(2);

// Staging memory has the appends' part, the transfers', and then the scheduler's.
int64_t AppendBytes(const Limits& limits) {
  return RoundUp(limits.staging_bytes, kStagingAlignment);
}

int64_t TransferBytes(const Limits& limits) {
  return RoundUp(limits.transfer_bytes, kStagingAlignment);
}

Scheduler::Options SchedulerOptions(const Engine::Options& options, const Backend& backend,
                                    Disk* disk) {
  const Limits& limits = options.limits;
  return {.models = options.models,
          .limits = limits,
          .quotas = options.quotas,
          .first_epoch = options.first_epoch,
          .folder = disk != nullptr ? std::optional(disk->TakeContents()) : std::nullopt,
          .memory = backend.staging().subspan(AppendBytes(limits) + TransferBytes(limits)),
          .on_state_event = options.on_state_event,
          .in_fleet = options.start_fleet_job != nullptr};
}

}  // namespace

int64_t Engine::StagingBytes(std::span<const ModelPlan> models, const Limits& limits,
                             bool has_disk) {
  return AppendBytes(limits) + TransferBytes(limits) +
         Scheduler::MemoryBytes(models, limits, has_disk);
}

Engine::Engine(std::unique_ptr<Backend> backend, Options options, std::unique_ptr<Disk> disk)
    : options_(std::move(options)),
      backend_(std::move(backend)),
      disk_(std::move(disk)),
      backend_wakes_(backend_->WakeOnCompletion([this] { inbox_.Wake(); })),
      append_staging_(backend_->staging().first(AppendBytes(options_.limits))),
      transfer_staging_(backend_->staging().subspan(AppendBytes(options_.limits),
                                                    TransferBytes(options_.limits))),
      scheduler_(SchedulerOptions(options_, *backend_, disk_.get()), MonotonicNow()),
      thread_([this] { Run(); }) {}

Engine::~Engine() {
  Drain().IgnoreError();
  Post([this](Scheduler&, absl::Time) { quit_ = true; });
  thread_.join();
}

void Engine::AfterTombstones(absl::AnyInvocable<void() &&> task) {
  if (disk_ == nullptr || !disk_->has_tombstones()) return std::move(task)();
  Post([this, task = std::move(task)](Scheduler& scheduler, absl::Time) mutable {
    disk_->Append(scheduler.TakeTombstones());
    disk_->AfterWriting([this, task = std::move(task)]() mutable {
      Post([task = std::move(task)](Scheduler&, absl::Time) mutable { std::move(task)(); });
    });
  });
}

SchedulerStats Engine::CollectStats() {
  std::promise<SchedulerStats> promise;
  std::future<SchedulerStats> stats = promise.get_future();
  Post([promise = std::move(promise)](Scheduler& scheduler, absl::Time now) mutable {
    scheduler.Tick(now);
    promise.set_value(scheduler.CollectStats());
  });
  return stats.get();
}

absl::Status Engine::Drain() {
  if (!drained_) drained_ = Stop();
  return *drained_;
}

absl::Status Engine::Stop() {
  RunUntilIdle(&Scheduler::StopAdmitting);
  IdleReport report = RunUntilIdle(&Scheduler::SaveAll);
  // Last, so that during the saves the sessions that peers ask for are released first.
  if (options_.start_fleet_job) report = RunUntilIdle(&Scheduler::ReleaseAll);
  const auto& [device, files_out_of_date] = report;
  const std::string files =
      files_out_of_date == 0
          ? ""
          : absl::StrCat("the state folder is out of date for ", files_out_of_date, " sessions");
  if (!device.ok()) {
    return absl::InternalError(
        absl::StrCat("the device failed: ", device.message(), files.empty() ? "" : "; ", files));
  }
  if (!files.empty()) return absl::DataLossError(files);
  return disk_ != nullptr ? disk_->MarkCleanStop() : absl::OkStatus();
}

Engine::IdleReport Engine::RunUntilIdle(void (Scheduler::*step)(absl::Time)) {
  std::promise<IdleReport> promise;
  std::future<IdleReport> report = promise.get_future();
  Post([this, step, promise = std::move(promise)](Scheduler& scheduler, absl::Time now) mutable {
    (scheduler.*step)(now);
    on_idle_ = std::move(promise);
  });
  return report.get();
}

void Engine::Run() {
  pthread_setname_np(pthread_self(), "rondo-engine");
  std::vector<Task> tasks;
  while (!quit_) {
    WaitForWork();
    // Before the lanes are polled, so that a job which ends after its poll wakes the next
    // iteration.
    inbox_.TakeAll(tasks);
    const absl::Time now = MonotonicNow();
    if (busy_lanes_ > 0 || !tasks.empty()) last_busy_ = now;

    FinishJobs(now);
    for (Task& task : tasks) std::move(task)(scheduler_, now);
    tasks.clear();
    scheduler_.Tick(now);
    StartJobs(now);
    StartDiskJobs();
    std::vector<Tombstone> tombstones = scheduler_.TakeTombstones();
    if (disk_ != nullptr) disk_->Append(std::move(tombstones));
    for (FleetJob& job : scheduler_.TakeFleetJobs()) options_.start_fleet_job(std::move(job));

    if (on_idle_ && scheduler_.idle()) {
      std::exchange(on_idle_, std::nullopt)->set_value({failure_, scheduler_.files_out_of_date()});
    }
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
    std::optional<Job> job = NextJob(lane, now);
    if (!job) return;
    if (const auto* batch = std::get_if<BatchJob>(&*job)) options_.on_batch(*batch);
    backend_->Start(lane, *std::move(job));
    ++busy_lanes_;
  }
}

std::optional<Job> Engine::NextJob(int lane, absl::Time now) {
  std::optional<Job> job = scheduler_.Start(lane, now);
  for (int other = 0; !job && other < options_.limits.lanes; ++other) {
    if (scheduler_.lane_busy(other) && backend_->NearsEnd(other)) {
      job = scheduler_.StartAhead(lane, other, now);
    }
  }
  return job;
}

void Engine::StartDiskJobs() {
  for (const DiskJob& job : scheduler_.TakeDiskJobs()) {
    disk_->Start(job, [this, key = job.file.key](const absl::Status& status) {
      Post([key, status](Scheduler& scheduler, absl::Time now) {
        scheduler.FinishDiskJob(key, status, now);
      });
    });
  }
}

void Engine::WaitForWork() {
  const absl::Time now = MonotonicNow();
  if (!backend_wakes_ && (busy_lanes_ > 0 || now - last_busy_ < kSpinTime)) {
    return std::this_thread::yield();
  }
  // The cap keeps an infinite wait within the range of the standard library's clocks.
  inbox_.Wait(std::min(scheduler_.NextTick() - now, absl::Hours(1)));
}

}  // namespace rondo
