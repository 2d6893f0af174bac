#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/backend/backend.h"
#include "server/core/batcher.h"
#include "server/core/limits.h"
#include "server/core/reply_cache.h"
#include "server/core/request.h"
#include "server/core/session.h"
#include "server/core/session_table.h"

namespace rondo {

// The scheduler's state in figures.
struct Census {
  std::vector<int64_t> sessions;  // Live, by model.
  int64_t session_bytes = 0;      // Of the pool, as is spare_bytes.
  int64_t spare_bytes = 0;
  int64_t queued_appends = 0;  // Those that are running included.
  int64_t reply_cache_bytes = 0;
  int64_t expired_sessions = 0;  // Since the start.
};

// Decides what happens to every request, and what the back end runs. It is a deterministic state
// machine for one thread: requests and ended jobs go in, answers and new jobs come out. It reads no
// clock, and the `now` that it is given must never decrease.
//
// admission.cc has the way in, scheduler.cc the way out.
class Scheduler {
 public:
  // How many requests may wait for one append: the original and its retries.
  static constexpr size_t kMaxWaiters = 16;

  // Epochs count up from `first_epoch`, which must be positive and should differ between runs.
  Scheduler(std::vector<ModelPlan> models, const Limits& limits, Epoch first_epoch);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // Takes a call's appends in order.
  void Submit(const std::shared_ptr<AppendCall>& call, absl::Time now);

  // Fails a submitted call's appends, unless they are running or a retry waits for them too.
  void Cancel(AppendCall& call, absl::Time now);

  // Queues the export behind the session's appends.
  void Submit(Export request, absl::Time now);

  // Answers at once: the copy to the device is first in the new session's queue.
  Answer Submit(Import request, absl::Time now);

  Answer Describe(const SessionKey& key) const;

  // Matches any epoch that the session has been in. The epoch 0 matches any session.
  Answer Close(const SessionKey& key, Epoch epoch, absl::Time now);

  // Refuses new work from now on. What is queued still runs, and retries are still answered.
  void StopAdmitting() { stopping_ = true; }

  // What a free lane should run, if anything. The lane is then busy until Finish.
  std::optional<Job> Start(int lane, absl::Time now);

  // Settles a busy lane's job. After an error, everything pending and everything new is refused.
  void Finish(int lane, const absl::StatusOr<JobTimes>& result, absl::Time now);

  // Call Expire when NextExpiry comes.
  void Expire(absl::Time now) { sessions_.Expire(now); }
  absl::Time NextExpiry() const { return sessions_.NextExpiry(); }

  bool lane_busy(int lane) const { return lanes_[lane].has_value(); }
  bool idle() const { return sessions_.all_idle(); }  // Nothing is queued or running.
  Census TakeCensus() const;

 private:
  using WorkIterator = std::list<Work>::iterator;

  // These three either take charge of the waiter or return a refusal for it.
  std::optional<Refusal> Admit(Append& append, const Waiter& waiter, absl::Time now);
  std::optional<Refusal> AdmitOpening(Append& append, const Waiter& waiter, absl::Time now);
  std::optional<Refusal> AdmitTo(Session& session, Append& append, const Waiter& waiter,
                                 absl::Time now);

  void Enqueue(Session& session, Append& append, const Waiter& waiter, absl::Time now);

  // `session` is null if the work would create it.
  std::optional<Refusal> CheckRoom(const Session* session) const;
  std::optional<Refusal> CheckRoom(const Session* session, const Append& append) const;

  Job MakeJob(const Batch& batch, absl::Time now);
  TokenRun MakeRun(Session& session) const;
  void FinishWork(Session& session, const JobTimes& times, absl::Time now);
  void Commit(Session& session, QueuedAppend& append);
  // Commits the appends at the front of the queue that have no work for the back end.
  void CommitEmptyAppends(Session& session, absl::Time now);

  // Answers the waiters that have gone, and fails the appends that this leaves with none.
  void DropAbandoned(Session& session, absl::Time now);
  // Fails all of a session's work that is not running.
  void DropAll(Session& session, const Refusal& refusal);
  WorkIterator Drop(Session& session, WorkIterator work, const Refusal& refusal);
  WorkIterator Remove(Session& session, WorkIterator work);

  // Ends every change to a session: lines it up, lets it idle, or destroys it.
  void Settle(Session& session, absl::Time now);

  const std::vector<ModelPlan> models_;
  const Limits limits_;
  SessionTable sessions_;
  Batcher batcher_;
  ReplyCache replies_;
  std::vector<std::optional<Batch>> lanes_;
  int64_t queued_appends_ = 0;
  bool stopping_ = false;
  std::optional<Refusal> failure_;
};

}  // namespace rondo
