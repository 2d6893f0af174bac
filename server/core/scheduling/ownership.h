#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/core/directory/directory.h"
#include "server/core/directory/session_table.h"
#include "server/core/fleet_job.h"
#include "server/core/scheduling/queues.h"
#include "server/core/sessions/context.h"
#include "server/core/sessions/reply_cache.h"
#include "server/core/state/state_store.h"

namespace rondo {

// In a fleet, holds each request until this replica owns its key, and starts the jobs that claim
// and give up keys. On a lone server every request passes at once. A key goes through these steps:
//
//   claiming -> open -> saving -> leaving     A peer wants the session.
//   claiming -> open -> leaving               The session has ended, or never began.
//
// Requests wait in order at any step but `open`. Those that wait for a claim are all admitted
// before a release can begin, so two replicas that want one session both make progress.
class Ownership {
 public:
  // Called once: without a refusal, at a moment when the key is open. It may start other events.
  using Visit = absl::AnyInvocable<void(std::optional<Refusal>) &&>;

  static constexpr absl::Duration kRetryPause = absl::Milliseconds(250);

  Ownership(Context& context, Directory& directory, SessionTable& sessions, ReplyCache& replies,
            StateStore& store, Queues& queues);

  template <typename Visitor>
  void Await(const SessionKey& key, Visitor visit) {
    if (!context_.in_fleet || IsOpen(key)) return std::move(visit)(std::nullopt);
    Park(key, std::move(visit));
  }
  void AwaitBoth(const SessionKey& child, const SessionKey& parent, Visit visit);

  // Delays the answer to a close until Valkey has recorded it, or has failed to. The client can
  // then rely on the tombstone, and on the room freed in its quota.
  OnAnswer AfterLeaving(const SessionKey& key, OnAnswer on_closed);

  // Starts to hand a live session over, after the work that it has accepted. It does nothing if the
  // key is not open or the save fails, so the peer must ask again.
  void Release(const SessionKey& key);
  void ReleaseAll();

  std::vector<FleetJob> TakeJobs() { return std::exchange(jobs_, {}); }
  void FinishClaim(const SessionKey& key, absl::StatusOr<Claimed> claimed);
  void FinishLeaving(const SessionKey& key, const absl::Status& status);

  absl::Time NextRetry() const;
  void RetryDue();

  // Handles one finished save or one key whose session has gone. Returns false if there was
  // neither.
  bool Advance();

  bool idle() const { return jobs_in_flight_ == 0; }

 private:
  enum class Step { kClaiming, kOpen, kSaving, kLeaving };

  struct Claim {
    Step step = Step::kClaiming;
    std::vector<Visit> parked;
    std::vector<OnAnswer> closes;
    FleetJob last_job{.kind = FleetJob::Kind::kDeleteClaim};
    // Why `last_job` failed. New requests get this instead of waiting.
    std::optional<Refusal> stuck;
  };

  bool IsOpen(const SessionKey& key) const;
  void Park(const SessionKey& key, Visit visit);
  std::optional<Refusal> CheckRoom(const Claim* claim) const;
  std::vector<Visit> Unpark(Claim& claim);
  void Open(const SessionKey& key, Claim& claim);
  void FinishSave(const SessionKey& key, bool saved);
  void LeaveIfUnused(const SessionKey& key);
  void Leave(const SessionKey& key, Claim& claim);
  void Start(FleetJob job);

  Context& context_;
  Directory& directory_;
  SessionTable& sessions_;
  ReplyCache& replies_;
  StateStore& store_;
  Queues& queues_;

  absl::node_hash_map<SessionKey, Claim> claims_;
  // By child, the forks that wait for their parents.
  absl::flat_hash_map<SessionKey, int64_t> forks_;
  int64_t parked_ = 0;
  std::vector<std::pair<SessionKey, bool>> finished_saves_;
  std::deque<std::pair<absl::Time, SessionKey>> retries_;
  std::vector<FleetJob> jobs_;
  int64_t jobs_in_flight_ = 0;
};

}  // namespace rondo
