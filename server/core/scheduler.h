#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/backend/backend.h"
#include "server/backend/model_plan.h"
#include "server/base/limits.h"
#include "server/core/disk_job.h"
#include "server/core/fleet_job.h"
#include "server/core/generate.h"
#include "server/core/request.h"
#include "server/core/stats.h"

namespace rondo {

// Decides what happens to every request, and what the back end and the disk do. It is a
// deterministic state machine for one thread: requests and ended jobs go in, answers and new jobs
// come out. It reads no clock, and the `now` that it is given must never decrease. No call takes
// longer because more sessions are live, but for a logarithm.
//
// It only routes events to its parts, which docs/scheduler.md lists.
class Scheduler {
 public:
  struct Options {
    std::vector<ModelPlan> models;
    Limits limits;
    Quotas quotas;
    Epoch first_epoch{1};  // Positive, and best random: no two runs may share an epoch.
    std::optional<FolderContents> folder;
    std::span<std::byte> memory;  // MemoryBytes of the back end's staging memory.
    OnStateEvent on_state_event = [](const StateEvent&) {};
    bool in_fleet = false;  // Only with a folder, and one that is empty.
  };

  // The staging memory needed for drawn tokens, the host tier, the prefix cache and disk buffers.
  static int64_t MemoryBytes(std::span<const ModelPlan> models, const Limits& limits,
                             bool has_folder);

  Scheduler(Options options, absl::Time now);
  ~Scheduler();

  // Takes a call's appends in order.
  void Submit(const std::shared_ptr<AppendCall>& call, absl::Time now);
  // Fails a submitted call's appends, unless they are running or a retry waits for them too.
  void Cancel(AppendCall& call, absl::Time now);

  void Submit(const std::shared_ptr<GenerateCall>& call, absl::Time now);
  // Reports that `tokens` more of a call's tokens have been sent to its client. Like Cancel, it is
  // harmless after the call has ended.
  void Acknowledge(GenerateCall& call, int64_t tokens, absl::Time now);
  void Cancel(GenerateCall& call, absl::Time now);

  // An export, a fork or a save queues behind the session's appends. No request in this group can
  // be cancelled.
  void Submit(Export request, absl::Time now);
  void Submit(Fork request, absl::Time now);
  void Submit(Save request, absl::Time now);
  void Submit(Import request, absl::Time now);
  void Submit(const AbortImport& request, absl::Time now);
  void Submit(Close request, absl::Time now);

  // Submit(Keep), Describe and LatestGeneration answer at once, so in a fleet they see only this
  // replica's sessions. WhenOwned first claims the session for this replica, and then calls
  // `visit`, which may call them.
  using Visit = absl::AnyInvocable<void(std::optional<Refusal> refusal, absl::Time now) &&>;
  void WhenOwned(const SessionKey& key, Visit visit, absl::Time now);
  Answer Submit(const Keep& request, absl::Time now);
  Answer Describe(const SessionKey& key) const;
  std::optional<Generation> LatestGeneration(const SessionKey& key) const;

  ListResult List(const Listing& listing) const;
  std::vector<int64_t> SessionsOf(const std::string& owner) const;  // Live, by model.
  SchedulerStats CollectStats() const;                              // As of the latest event.

  // The next job for a free lane, if there is one. The lane is then busy until Finish.
  std::optional<Job> Start(int lane, absl::Time now);
  // When Start has nothing and the batch on `after_lane` NearsEnd: the next step of its
  // generations, if that can be planned before their tokens are known. Finish that lane first.
  std::optional<Job> StartAhead(int lane, int after_lane, absl::Time now);
  // Commits the results of a busy lane's job. After an error, all pending and new requests are
  // refused.
  void Finish(int lane, const absl::StatusOr<JobTimes>& result, absl::Time now);
  bool lane_busy(int lane) const;

  // Takes the disk jobs that have come up since the last call. Report each one's end to
  // FinishDiskJob.
  std::vector<DiskJob> TakeDiskJobs();
  void FinishDiskJob(const SessionKey& key, const absl::Status& status, absl::Time now);

  // Takes the tombstones made since the last call, which a lone server writes to its state folder.
  std::vector<Tombstone> TakeTombstones();

  // The jobs for a fleet, like those for the disk. FinishClaim ends a claim, FinishGrowth a resize
  // that has a `grant`, and FinishLeaving a job that gives a key up.
  std::vector<FleetJob> TakeFleetJobs();
  void FinishClaim(const SessionKey& key, absl::StatusOr<Claimed> claimed, absl::Time now);
  void FinishGrowth(const SessionKey& key, uint64_t grant, bool granted, absl::Time now);
  void FinishLeaving(const SessionKey& key, const absl::Status& status, absl::Time now);
  // Starts to hand a session over to a peer. If that fails, as when the session cannot be saved, no
  // job follows and the peer must ask again.
  void Release(const SessionKey& key, absl::Time now);

  // Call Tick when NextTick comes: it expires sessions, and saves those whose interval is up.
  void Tick(absl::Time now);
  absl::Time NextTick() const;

  // For a clean stop, call StopAdmitting and then SaveAll, and after each wait until idle().
  // StopAdmitting refuses new work and ends generations and long prefills; other work still runs,
  // and retries are still answered. After SaveAll no session changes, and each is written once.
  void StopAdmitting(absl::Time now);
  void SaveAll(absl::Time now);
  void ReleaseAll(absl::Time now);  // In a fleet, follows SaveAll in the same way.
  bool idle() const;                // Nothing is queued, running or moving.

  // How many files do not match their sessions: stale, missing or left behind.
  int64_t files_out_of_date() const;

 private:
  struct Parts;

  std::unique_ptr<Parts> parts_;
};

}  // namespace rondo
