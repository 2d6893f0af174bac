#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>

#include "kernels/readout.h"
#include "server/core/directory/session_table.h"
#include "server/core/scheduling/batcher.h"
#include "server/core/sessions/context.h"
#include "server/core/sessions/reply_cache.h"
#include "server/core/sessions/session.h"
#include "server/core/state/state_store.h"

namespace rondo {

// The life of accepted work, in each session's queue: it either commits or is dropped, and either
// way all who wait for it are told. Every member that changes a session touches it.
class Queues {
 public:
  Queues(Context& context, SessionTable& sessions, ReplyCache& replies, Batcher& batcher,
         StateStore& store);

  void Push(Session& session, Work work);
  void StartGenerator(Session& session, std::unique_ptr<Generator> generator);

  // Each is for the front work, when it is of that kind and has no more to do.
  void CommitAppend(Session& session);
  void CommitStep(Session& session, SampledToken token);
  void FinishImportPart(Session& session);
  void CommitFork(Session& parent);
  void FinishExport(Session& session);

  // Whether the front work is an append that nobody waits for any more.
  bool FrontIsAbandoned(Session& session) const;
  // Answers the waiters that have gone, and fails the appends that this leaves with none.
  void DropAbandoned(Session& session);
  // Fails all of a session's work that is not running, and its generation unless that is.
  void DropAll(Session& session, const Refusal& refusal);

  // Ends a live session, and fails its work with what SessionTable::WhyGone then says.
  void End(Session& session, Reason why);
  // Ends a session that has no work, here only: its file stays, for another replica.
  void HandOver(Session& session);

  // Call when the scheduler starts to stop, or the device fails: paused generations and imports
  // that wait for their clients must hear.
  void TouchAllWaiting();

  // Ends every event. Each touched session is lined up, left idle or destroyed, and whatever moves
  // have become possible begin.
  void Settle();

  int64_t queued_appends() const { return queued_appends_; }
  int64_t generations() const { return generations_; }

 private:
  using WorkIterator = std::list<Work>::iterator;

  void Settle(Session& session);
  // Does what the front work needs if that takes no job. Returns whether the queue has changed.
  bool AdvanceWithoutJob(Session& session);
  // Queues a generation's next step, or ends it.
  void TendGenerator(Session& session);
  void EndGenerator(Session& session, std::optional<Refusal> refusal);

  void Retire(Session& session, std::optional<Reason> why, bool keep_file);
  void CommitArrival(Session& session);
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
  Line generating_;
  int64_t generations_ = 0;
  int64_t queued_appends_ = 0;
};

}  // namespace rondo
