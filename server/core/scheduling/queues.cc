#include "server/core/scheduling/queues.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <variant>

#include "server/core/scheduling/checks.h"

namespace rondo {
namespace {

Refusal WasClosed(const SessionKey& key) {
  return Refuse(Reason::kSessionClosed, "session ", Quote(key.id), " was closed");
}

// How many tokens the state has once the front work has run.
int64_t LengthDuringWork(Session& session) {
  if (const auto* append = session.front<QueuedAppend>())
    return static_cast<int64_t>(append->end());
  const auto* step = session.front<Step>();
  return static_cast<int64_t>(session.position + (step != nullptr ? step->tokens() : 0));
}

// Nothing for a save, which StateStore arranges itself, for a fork's child, which its parent's job
// fills, or for a fork whose child has no room yet.
std::optional<Demand> DemandOf(Session& session, const ModelPlan& model) {
  if (session.queue.empty() || session.front<Save>() || session.forking_parent() != nullptr) {
    return std::nullopt;
  }
  Demand demand{.tokens = LengthDuringWork(session)};
  if (const auto* append = session.front<QueuedAppend>()) {
    demand.prefill = append->phase() == Phase::kPrefill;
    demand.rewind = append->rewind;
    if (append->is_prompt()) {
      demand.most_tokens =
          std::min(demand.tokens + session.generator->tokens_left(), model.max_context_tokens);
    }
  } else if (const auto* fork = session.front<QueuedFork>()) {
    if (fork->child->state.awaits_cache()) return std::nullopt;
    demand.child = fork->child;
  }
  return demand;
}

// Whether the session's next work waits for the fleet to approve more pages under the quota. A fork
// runs from the parent's queue but its pages are charged to the child, so the child is checked.
bool AwaitsGrant(Session& session) {
  const auto* fork = session.front<QueuedFork>();
  return (fork != nullptr ? *fork->child : session).awaited_grant != 0;
}

}  // namespace

Queues::Queues(Context& context, SessionTable& sessions, ReplyCache& replies, Batcher& batcher,
               StateStore& store)
    : context_(context),
      sessions_(sessions),
      replies_(replies),
      batcher_(batcher),
      store_(store),
      speculation_(context.models.begin(), context.models.end()),
      cached_tokens_(context.models.size()) {}

void Queues::Count(SchedulerStats& stats) const {
  stats.queued_appends = queued_appends_;
  stats.generations = generating_.size();
  for (size_t model = 0; model < speculation_.size(); ++model) {
    stats.tokens.push_back({.cache_hits = cached_tokens_[model],
                            .guessed = speculation_[model].guessed(),
                            .guessed_right = speculation_[model].guessed_right()});
  }
}

void Queues::Push(Session& session, Work work) {
  if (std::holds_alternative<QueuedAppend>(work)) ++queued_appends_;
  session.queue.push_back(std::move(work));
  sessions_.MarkBusy(session);
  context_.MarkDirty(session);
}

void Queues::CommitAppend(Session& session, const ScoredToken* draw) {
  QueuedAppend& append = *session.front<QueuedAppend>();
  SessionRecord& record = session.record;
  const Epoch named_epoch = std::exchange(record.epoch, append.next_epoch);
  session.position = append.end();
  session.rewindable_tokens = append.RewindableAfter(session.rewindable_tokens);
  RememberCommit(record, named_epoch, append.request_id, append.position);
  Commit(session, append.tokens, append.rewind);

  const ModelPlan& model = context_.ModelOf(session);
  if (model.speculation) RememberIds(session, append.Ids(model), append.rewind);
  cached_tokens_[session.key.model] += append.cached_tokens;

  Answer answer{.epoch = record.epoch,
                .position = session.position,
                .rewindable_tokens = session.rewindable_tokens,
                .cached_tokens = append.cached_tokens};
  if (append.is_prompt()) {
    Generator& generator = *session.generator;
    record.generation = generator.Start(answer, append.times);
    if (model.speculation) generator.LookUpIn(session.recent_ids);
    if (draw != nullptr) generator.Take({}, draw, *record.generation, context_.now);
  } else {
    if (append.not_finite) {
      answer.refusal = NotFinite(/*committed=*/true);
      append.payload = std::make_shared<Payload>(nullptr, nullptr, std::span<std::byte>());
    }
    std::optional<AppendTimes> times = append.times;
    for (const Waiter& waiter : append.waiters) {
      waiter.Respond({.answer = answer,
                      .payload = append.payload,
                      .times = std::exchange(times, std::nullopt)});
    }
    if (append.may_be_retried) {
      replies_.Add(session.replies, session.key.owner,
                   {.epoch = named_epoch,
                    .request = std::move(static_cast<AppendSignature&>(append)),
                    .answer = answer,
                    .payload = std::move(append.payload)});
    }
  }
  Remove(session, session.queue.begin());
}

void Queues::FinishImportPart(Session& session) {
  IncomingState& incoming = *session.front<IncomingState>();
  if (!incoming.lacks_last_part()) return CommitIncoming(session);
  if (!session.live) return DropAll(session, WasClosed(session.key));
  incoming.Respond(session.MakeAnswer());
  context_.MarkDirty(session);
}

void Queues::CommitIncoming(Session& session) {
  session.blank = false;
  Commit(session, /*tokens=*/0, /*rewind=*/0);
  session.front<IncomingState>()->Respond(
      session.live ? session.MakeAnswer()
                   : Answer{.epoch = session.record.epoch, .position = session.position});
  Remove(session, session.queue.begin());
}

void Queues::CommitFork(Session& parent) {
  Session& child = *parent.front<QueuedFork>()->child;
  child.recent_ids = parent.recent_ids;
  CommitIncoming(child);
  Remove(parent, parent.queue.begin());
}

void Queues::FinishExport(Session& session) {
  std::move(session.front<Export>()->on_answered)({.epoch = session.record.epoch,
                                                   .position = session.position,
                                                   .rewindable_tokens = session.rewindable_tokens});
  Remove(session, session.queue.begin());
}

void Queues::Commit(Session& session, int64_t tokens, int64_t rewind) {
  if (!std::exchange(session.has_state, true) && session.live && !session.is_sessionless()) {
    sessions_.MarkOpened(session);
  }
  session.blank &= tokens == 0;
  session.rolled_back = false;
  store_.Commit(session, tokens, rewind);
}

void Queues::FinishGrowth(Session& session, bool granted) {
  session.awaited_grant = 0;
  context_.MarkDirty(session);
  if (Session* parent = session.forking_parent()) context_.MarkDirty(*parent);
  if (granted) return;
  sessions_.ChargePages(session, context_.PagesOf(session));  // So that the next work asks again.
  DropFront(session, sessions_.OverQuota(session.key));
}

Queues::WorkIterator Queues::Remove(Session& session, WorkIterator work) {
  context_.MarkDirty(session);
  // A step that runs ahead keeps the room.
  if (work == session.queue.begin() && session.running == 0) {
    Batcher::Remove(session);
    store_.Release(session);
  }
  if (std::holds_alternative<QueuedAppend>(*work)) --queued_appends_;
  return session.queue.erase(work);
}

void Queues::End(Session& session, Reason why) {
  Retire(session, why, /*keep_file=*/why == Reason::kSessionLost);
  DropAll(session, sessions_.WhyGone(session.key));
}

void Queues::HandOver(Session& session) {
  Retire(session, std::nullopt, /*keep_file=*/true);
  context_.MarkDirty(session);
}

void Queues::Retire(Session& session, std::optional<Reason> why, bool keep_file) {
  sessions_.End(session, why);
  store_.OnEnded(session, keep_file);
}

void Queues::MarkAllWaitingDirty() {
  const auto mark_dirty = [this](Session& session) { context_.MarkDirty(session); };
  generating_.ForEach(mark_dirty);
  sessions_.busy().ForEach(mark_dirty);
}

void Queues::Settle() {
  do {
    for (const StateStore::Failure& failure : store_.TakeFailures()) Fail(failure);
    while (Session* session = context_.dirty.front()) Settle(*session);
    store_.Advance();
  } while (!context_.dirty.empty());
}

void Queues::Settle(Session& session) {
  if (session.running > 0) return session.dirty.Unlink();
  do {
    AdvanceGenerator(session);
  } while (AdvanceWithoutJob(session));
  session.dirty.Unlink();

  if (session.live) {
    if (session.queue.empty()) sessions_.MarkIdle(session);
    if (session.state.tier() != Tier::kDevice) session.recent_ids = std::vector<int32_t>();
    const auto* incoming = session.front<IncomingState>();
    const bool can_run = store_.Acquire(session, DemandOf(session, context_.ModelOf(session)),
                                        !session.turn.linked()) &&
                         (incoming == nullptr || !incoming->awaits_part()) && !AwaitsGrant(session);
    return can_run ? batcher_.Add(session) : Batcher::Remove(session);
  }
  if (store_.Free(session)) sessions_.Destroy(session);
}

bool Queues::AdvanceWithoutJob(Session& session) {
  if (session.live && context_.ModelOf(session).page_bytes > 0) {
    const int64_t pages = std::max(context_.PagesOf(session), PagesFor(LengthDuringWork(session)));
    if (const std::optional<Refusal> refusal = sessions_.ChargePages(session, pages)) {
      DropWithDependents(session, session.queue.begin(), *refusal);
      return true;
    }
  }

  if (const auto* incoming = session.front<IncomingState>()) {
    std::optional<Refusal> why = incoming->awaits_part() ? WhyInterrupted(session) : std::nullopt;
    if (incoming->aborted) why = Refuse(Reason::kCancelled, "the import's call ended early");
    if (why) DropWithDependents(session, session.queue.begin(), *why);
    return why.has_value();
  }

  if (auto* save = session.front<Save>()) {
    if (!session.state.saved()) {
      SessionFiles::RequestSave(session);
      return false;
    }
    std::move(save->on_answered)(session.MakeAnswer());
    Remove(session, session.queue.begin());
    return true;
  }

  const auto* append = session.front<QueuedAppend>();
  if (context_.stopping && append != nullptr && append->phase() == Phase::kPrefill &&
      append->tokens - append->tokens_done > context_.ModelOf(session).slice_tokens) {
    DropAll(session, ShuttingDown());  // A stop does not wait for more than a slice.
    return true;
  }

  // An append of no tokens, such as a rewind, commits without a job, since a job would fold the
  // draft into the state and a second rewind may still need it. The exception is one that opens a
  // session, which must clear the slot. The state must still be on the device, so that an offloaded
  // state always matches its session's position.
  if (append == nullptr || append->tokens > 0 || !session.has_state ||
      session.state.tier() != Tier::kDevice || session.state.blocked()) {
    return false;
  }
  if (FrontIsAbandoned(session)) {
    DropAbandoned(session);
  } else {
    CommitAppend(session);
  }
  return true;
}

// Why a generation or an import must end now, since either could otherwise last as long as its
// client likes.
std::optional<Refusal> Queues::WhyInterrupted(const Session& session) const {
  if (!session.live) return WasClosed(session.key);
  if (context_.stopping) return ShuttingDown();
  if (session.leaving) return Moving(session.key);
  return std::nullopt;
}

}  // namespace rondo
