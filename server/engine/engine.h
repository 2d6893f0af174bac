#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/backend/backend.h"
#include "server/backend/model_plan.h"
#include "server/backend/staging.h"
#include "server/base/limits.h"
#include "server/core/scheduler.h"
#include "server/engine/disk.h"
#include "server/engine/inbox.h"

namespace rondo {

// The one thread that owns the scheduler and drives the back end and the disk. Its loop has three
// steps: settle the jobs that have ended, take in what was posted, and hand out new jobs.
//
// All members are thread-safe, but those that wait must not be called from the engine's thread.
class Engine {
 public:
  using Task = absl::AnyInvocable<void(Scheduler& scheduler, absl::Time now) &&>;

  struct Options {
    std::vector<ModelPlan> models;
    Limits limits;
    Quotas quotas;
    Epoch first_epoch{1};
    // These callbacks run on the engine's thread. `on_failure` runs at most once.
    std::function<void(const BatchJob&)> on_batch = [](const BatchJob&) {};
    OnStateEvent on_state_event = [](const StateEvent&) {};
    std::function<void()> on_failure = [] {};
    // Set only in a fleet, which needs a disk. It runs on the engine's thread and must not wait.
    // Post the job's end to the scheduler.
    std::function<void(FleetJob)> start_fleet_job;
  };

  // What BackendOptions::staging_bytes must be.
  static int64_t StagingBytes(std::span<const ModelPlan> models, const Limits& limits,
                              bool has_disk);

  // Without a disk, sessions end with the engine.
  Engine(std::unique_ptr<Backend> backend, Options options, std::unique_ptr<Disk> disk = nullptr);

  // Drains first. No lease may outlive the engine.
  ~Engine();

  // Runs a task on the engine's thread, after those posted before it. It must be quick.
  void Post(Task task) { inbox_.Push(std::move(task)); }

  // Runs a quick task once the tombstone log has recorded every session that has opened or ended so
  // far: on the engine's thread, or at once if there is no log. Replies that report either go
  // through here, so that after a crash the server still knows whatever it has told a client.
  void AfterTombstones(absl::AnyInvocable<void() &&> task);

  // Waits for the tasks posted so far.
  SchedulerStats CollectStats();

  // Refuses new work for good, waits until accepted work has been answered, and saves every session
  // if there is a disk. In a fleet it then releases them. An error says in full what went wrong:
  // the device failed, or sessions could not be saved. Tasks still run afterwards, and a second
  // call only repeats the result. One thread at a time.
  absl::Status Drain();

  // After Drain: waits for whatever the tasks posted since then have started.
  void AwaitIdle() { RunUntilIdle(&Scheduler::Tick); }

  const Backend& backend() const { return *backend_; }
  const Disk* disk() const { return disk_.get(); }
  bool has_disk() const { return disk_ != nullptr; }
  Staging& append_staging() { return append_staging_; }
  Staging& transfer_staging() { return transfer_staging_; }

 private:
  struct IdleReport {
    absl::Status device;
    int64_t files_out_of_date = 0;
  };

  absl::Status Stop();
  // Calls `step` on the engine's thread, and waits until the scheduler is idle.
  IdleReport RunUntilIdle(void (Scheduler::*step)(absl::Time));

  void Run();
  void FinishJobs(absl::Time now);
  void StartJobs(absl::Time now);
  std::optional<Job> NextJob(int lane, absl::Time now);
  void StartDiskJobs();
  void WaitForWork();

  const Options options_;
  Inbox<Task> inbox_;  // Outlives the back end and the disk, whose threads wake it.
  const std::unique_ptr<Backend> backend_;
  const std::unique_ptr<Disk> disk_;  // Its jobs use the back end's memory.
  const bool backend_wakes_;
  Staging append_staging_;
  Staging transfer_staging_;
  std::optional<absl::Status> drained_;

  // The thread's own.
  Scheduler scheduler_;
  int busy_lanes_ = 0;
  absl::Time last_busy_;
  absl::Status failure_;
  std::optional<std::promise<IdleReport>> on_idle_;
  bool quit_ = false;

  std::thread thread_;
};

}  // namespace rondo
