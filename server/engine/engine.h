#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/backend/backend.h"
#include "server/core/limits.h"
#include "server/core/scheduler.h"
#include "server/engine/inbox.h"
#include "server/engine/staging.h"

namespace rondo {

// The one thread that owns the scheduler and drives the back end. Its loop has three steps: settle
// the jobs that have ended, take in what was posted, and give each free lane a job.
//
// All members are thread-safe, but those that wait must not be called from the engine's thread.
class Engine {
 public:
  using Task = absl::AnyInvocable<void(Scheduler& scheduler, absl::Time now) &&>;

  struct Options {
    std::vector<ModelPlan> models;
    Limits limits;
    Epoch first_epoch{1};
    // Both run on the engine's thread. The second runs at most once.
    std::function<void(const BatchJob&)> on_batch = [](const BatchJob&) {};
    std::function<void()> on_failure = [] {};
  };

  // The back end's staging memory must hold the limits' staging_bytes and then transfer_bytes.
  Engine(std::unique_ptr<Backend> backend, Options options);

  // Drains first. No lease may outlive the engine.
  ~Engine();

  // Runs a task on the engine's thread, after those posted before it. It must be quick.
  void Post(Task task) { inbox_.Push(std::move(task)); }

  // Waits for the tasks posted so far.
  Census TakeCensus();

  // Refuses new work for good, and waits until accepted work has been answered. Returns the back
  // end's error, if it has had one. Tasks still run afterwards. One thread at a time.
  absl::Status Drain();

  const Backend& backend() const { return *backend_; }
  Staging& append_staging() { return append_staging_; }
  Staging& transfer_staging() { return transfer_staging_; }

 private:
  void Run();
  void FinishJobs(absl::Time now);
  void StartJobs(absl::Time now);
  void WaitForNews();

  const Options options_;
  Inbox<Task> inbox_;  // Outlives the back end, whose threads ring it.
  const std::unique_ptr<Backend> backend_;
  const bool backend_rings_;
  Staging append_staging_;
  Staging transfer_staging_;

  // The thread's own.
  Scheduler scheduler_;
  int busy_lanes_ = 0;
  absl::Status failure_;
  std::optional<std::promise<absl::Status>> drained_;
  bool quit_ = false;

  std::thread thread_;
};

}  // namespace rondo
