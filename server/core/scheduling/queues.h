#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/readout.h"
#include "server/core/directory/session_table.h"
#include "server/core/scheduling/batcher.h"
#include "server/core/sessions/context.h"
#include "server/core/sessions/reply_cache.h"
#include "server/core/sessions/session.h"
#include "server/core/sessions/speculation.h"
#include "server/core/state/state_store.h"

namespace rondo {

// Manages each session's queue of accepted work. Work either commits or is dropped, and either way
// all of its callers are answered. Every member that changes a session marks it dirty.
class Queues {
 public:
  Queues(Context& context, SessionTable& sessions, ReplyCache& replies, Batcher& batcher,
         StateStore& store);

  void Push(Session& session, Work work);
  void StartGenerator(Session& session, std::unique_ptr<Generator> generator);
  // Starts a Generator that carries on with the session's latest generation.
  void ResumeGenerator(Session& session, const GenerateCall& call);

  // Running ahead, for a session whose front work is running. RunsLastStep says that it needs no
  // further step. Otherwise PrepareStepAhead says whether its next work is sure to be a step of one
  // token, and takes the room for that. PushStepAhead then queues it.
  static bool RunsLastStep(Session& session);
  bool PrepareStepAhead(Session& session);
  void PushStepAhead(Session& session) { Push(session, Step{.ids = {kNoToken}}); }

  // Each finishes the work at the front of the queue, which must be of its kind. `draw` is the
  // token drawn after a prompt that ran as a job. A step's ids must already include the guesses of
  // the model's head.
  void CommitAppend(Session& session, const ScoredToken* draw = nullptr);
  void CommitStep(Session& session, const ScoredToken* draws);
  void FinishImportPart(Session& session);
  void CommitFork(Session& parent);
  void FinishExport(Session& session);

  // Whether the front work is an append that nobody waits for any more.
  bool FrontIsAbandoned(Session& session) const;
  // Answers the waiters that have gone, and fails the appends that this leaves with none.
  void DropAbandoned(Session& session);
  // Lets the front work go ahead, or fails it, once the fleet has answered the `awaited_grant`.
  void FinishGrowth(Session& session, bool granted);
  // Fails the front work, which is not running, and the work that depends on it.
  void DropFront(Session& session, const Refusal& refusal);
  // Fails all of a session's work that is not running, and its generation unless that is.
  void DropAll(Session& session, const Refusal& refusal);

  // Ends a live session, and fails its work with what SessionTable::WhyGone then says.
  void End(Session& session, Reason why);
  // Removes an idle session from this replica, and leaves its file for another.
  void HandOver(Session& session);

  // Call when the scheduler starts to stop, or the device fails: paused generations and imports
  // that wait for their clients must hear.
  void MarkAllWaitingDirty();

  // Call at the end of every event. Each dirty session is queued for a lane, left idle or
  // destroyed, and any moves that have become possible begin.
  void Settle();

  int64_t queued_appends() const { return queued_appends_; }
  Speculation& speculation(int model) { return speculation_[model]; }
  void Count(SchedulerStats& stats) const;

 private:
  using WorkIterator = std::list<Work>::iterator;

  void Settle(Session& session);
  // Does what the front work needs if that takes no job. Returns whether the queue has changed.
  bool AdvanceWithoutJob(Session& session);
  // Queues a generation's next step, or ends it.
  void AdvanceGenerator(Session& session);
  void PassDrawAhead(Session& session, int32_t id);
  Speculation* SpeculationOf(const Session& session);  // Null if its model has none.
  static void RememberIds(Session& session, std::span<const int32_t> ids, int64_t rewind);
  void EndGenerator(Session& session, std::optional<Refusal> refusal);

  void Retire(Session& session, std::optional<Reason> why, bool keep_file);
  void CommitIncoming(Session& session);
  void Commit(Session& session, int64_t tokens, int64_t rewind);
  void Fail(const StateStore::Failure& failure);
  std::optional<Refusal> WhyInterrupted(const Session& session) const;
  void DropWithDependents(Session& session, WorkIterator work, const Refusal& refusal);
  std::optional<Refusal> WhyAbandoned(const Session& session, const Work& work) const;
  WorkIterator Drop(Session& session, WorkIterator work, const Refusal& refusal);
  WorkIterator Remove(Session& session, WorkIterator work);

  Context& context_;
  SessionTable& sessions_;
  ReplyCache& replies_;
  Batcher& batcher_;
  StateStore& store_;
  SessionList generating_;
  std::vector<Speculation> speculation_;  // By model, as is cached_tokens_.
  std::vector<int64_t> cached_tokens_;
  int64_t queued_appends_ = 0;
};

}  // namespace rondo
