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
#include "server/core/census.h"
#include "server/core/disk_job.h"
#include "server/core/fleet_job.h"
#include "server/core/generate.h"
#include "server/core/limits.h"
#include "server/core/request.h"

namespace rondo {

// Decides what happens to every request, and what the back end and the disk do. It is a
// deterministic state machine for one thread: requests and ended jobs go in, answers and new jobs
// come out. It reads no clock, and the `now` that it is given must never decrease. No call takes
// longer because more sessions are live, but for a logarithm.
//
// It only routes events to its parts, which docs/architecture.md lists.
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

  // For sampled tokens, the host tier and the disk's lanes.
  static int64_t MemoryBytes(std::span<const ModelPlan> models, const Limits& limits,
                             bool has_folder);

  Scheduler(Options options, absl::Time now);
  ~Scheduler();

  // Takes a call's appends in order.
  void Submit(const std::shared_ptr<AppendCall>& call, absl::Time now);
  // Fails a submitted call's appends, unless they are running or a retry waits for them too.
  void Cancel(AppendCall& call, absl::Time now);

  void Submit(const std::shared_ptr<GenerateCall>& call, absl::Time now);
  // So many more of a call's tokens have left the server. Like Cancel, harmless after its end.
  void Acknowledge(GenerateCall& call, int64_t tokens, absl::Time now);
  void Cancel(GenerateCall& call, absl::Time now);

  // The first three take their turn behind the session's appends. None can be cancelled.
  void Submit(Export request, absl::Time now);
  void Submit(Fork request, absl::Time now);
  void Submit(Save request, absl::Time now);
  void Submit(Import request, absl::Time now);
  void Submit(const AbortImport& request, absl::Time now);
  void Submit(Close request, absl::Time now);

  // The next three answer at once, so in a fleet they know only the sessions that are here.
  // WhenOwned brings one, as any other request would, and then calls `visit`, which may call them.
  using Visit = absl::AnyInvocable<void(std::optional<Refusal> refusal, absl::Time now) &&>;
  void WhenOwned(const SessionKey& key, Visit visit, absl::Time now);
  Answer Submit(const Keep& request, absl::Time now);
  Answer Describe(const SessionKey& key) const;
  std::optional<Generation> LatestGeneration(const SessionKey& key) const;

  SessionList List(const Listing& listing) const;
  std::vector<int64_t> SessionsOf(const std::string& owner) const;  // Live, by model.
  Census TakeCensus() const;                                        // As of the latest event.

  // What a free lane should run, if anything. The lane is then busy until Finish.
  std::optional<Job> Start(int lane, absl::Time now);
  // Settles a busy lane's job. After an error, everything pending and everything new is refused.
  void Finish(int lane, const absl::StatusOr<JobTimes>& result, absl::Time now);
  bool lane_busy(int lane) const;

  // The jobs for the disk that have come up since the last call, and the end of one of them.
  std::vector<DiskJob> TakeDiskJobs();
  void FinishDiskJob(const SessionKey& key, const absl::Status& status, absl::Time now);

  // Of the sessions that have ended since the last call, for a lone server's state folder.
  std::vector<Tombstone> TakeTombstones();

  // The jobs for a fleet, like those for the disk. FinishClaim ends a claim, and FinishLeaving any
  // other.
  std::vector<FleetJob> TakeFleetJobs();
  void FinishClaim(const SessionKey& key, absl::StatusOr<Claimed> claimed, absl::Time now);
  void FinishLeaving(const SessionKey& key, const absl::Status& status, absl::Time now);
  // A peer wants this session. If no job comes of it, as when the session cannot be saved, ask
  // again.
  void Release(const SessionKey& key, absl::Time now);

  // Call Tick when NextTick comes: it expires sessions, and saves those whose interval is up.
  void Tick(absl::Time now);
  absl::Time NextTick() const;

  // A clean stop is these two in turn, each followed by a wait until idle. The first refuses new
  // work and ends generations and long prefills; the rest still runs, and retries are still
  // answered. After the second no session changes, and the wait ends with each saved or its failure
  // known.
  void StopAdmitting(absl::Time now);
  void SaveAll(absl::Time now);
  void ReleaseAll(absl::Time now);  // In a fleet, a third step of the same kind.
  bool idle() const;                // Nothing is queued, running or moving.

  // How many files do not match their sessions: stale, missing or left behind.
  int64_t files_out_of_date() const;

 private:
  struct Parts;

  std::unique_ptr<Parts> parts_;
};

}  // namespace rondo
