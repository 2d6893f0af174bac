#include "server/core/scheduling/queues.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <variant>

#include "server/core/scheduling/checks.h"

namespace rondo {
namespace {

std::list<Work>::iterator FirstNotRunning(Session& session) {
  return std::next(session.queue.begin(), session.running ? 1 : 0);
}

bool BelongsToGenerator(const Work& work) {
  const auto* append = std::get_if<QueuedAppend>(&work);
  return append != nullptr ? append->is_prompt() : std::holds_alternative<Step>(work);
}

Refusal EarlierFailed(const Refusal& cause) {
  return Refuse(Reason::kEarlierAppendFailed,
                "an earlier request to this session failed: ", cause.message);
}

Refusal WasClosed(const SessionKey& key) {
  return Refuse(Reason::kSessionClosed, "session ", Quote(key.id), " was closed");
}

// How many tokens the state has once the front work has run.
int64_t LengthDuringWork(Session& session) {
  const auto* append = session.front<QueuedAppend>();
  return static_cast<int64_t>(
      append != nullptr ? append->end() : session.position + (session.front<Step>() ? 1 : 0));
}

// A save is the store's own business, and a child's first work is done by its parent's job.
std::optional<Demand> DemandOf(Session& session) {
  const auto* arrival = session.front<Arrival>();
  if (session.queue.empty() || session.front<Save>() || (arrival && arrival->parent != nullptr)) {
    return std::nullopt;
  }
  Demand demand{.tokens = LengthDuringWork(session)};
  if (const auto* append = session.front<QueuedAppend>()) {
    demand.prefill = append->phase() == Phase::kPrefill;
    demand.rewind = append->rewind;
  } else if (const auto* fork = session.front<QueuedFork>()) {
    demand.child = fork->child;
  }
  return demand;
}

// Lets the callers go that have left an append which others still wait for.
void DismissGoneWaiters(Session& session, QueuedAppend& append, absl::Time now) {
  if (append.is_prompt()) return session.generator->DismissGone(session.MakeAnswer(), now);
  absl::erase_if(append.waiters, [&](const Waiter& waiter) {
    const std::optional<Refusal> why = waiter.WhyGone(now);
    if (why) waiter.Tell({.answer = session.MakeAnswer(why)});
    return why.has_value();
  });
}

}  // namespace

Queues::Queues(Context& context, SessionTable& sessions, ReplyCache& replies, Batcher& batcher,
               StateStore& store)
    : context_(context), sessions_(sessions), replies_(replies), batcher_(batcher), store_(store) {}

void Queues::Push(Session& session, Work work) {
  if (std::holds_alternative<QueuedAppend>(work)) ++queued_appends_;
  session.queue.push_back(std::move(work));
  sessions_.MarkBusy(session);
  context_.Touch(session);
}

void Queues::StartGenerator(Session& session, std::unique_ptr<Generator> generator) {
  session.generator = std::move(generator);
  generating_.Join(session.generating);
  ++generations_;
  context_.Touch(session);
}

void Queues::CommitAppend(Session& session) {
  QueuedAppend& append = *session.front<QueuedAppend>();
  SessionRecord& record = session.record;
  const Epoch named_epoch = std::exchange(record.epoch, append.next_epoch);
  session.position = append.end();
  session.rewindable_tokens = append.RewindableAfter(session.rewindable_tokens);
  RememberCommit(record, named_epoch, append.request_id, append.position);
  Commit(session, append.tokens, append.rewind);

  if (append.is_prompt()) {
    record.generation = session.generator->Start(record.epoch, session.position, append.times);
  } else {
    const Answer answer{.epoch = record.epoch,
                        .position = session.position,
                        .rewindable_tokens = session.rewindable_tokens};
    std::optional<AppendTimes> times = append.times;
    for (const Waiter& waiter : append.waiters) {
      waiter.Tell({.answer = answer,
                   .payload = append.payload,
                   .times = std::exchange(times, std::nullopt)});
    }
    if (append.may_be_retried) {
      replies_.Add(session.replies, {.epoch = named_epoch,
                                     .request_id = std::move(append.request_id),
                                     .position = append.position,
                                     .tokens = append.tokens,
                                     .draft = append.draft,
                                     .rewind = append.rewind,
                                     .readout = append.readout,
                                     .answer = answer,
                                     .payload = std::move(append.payload)});
    }
  }
  Remove(session, session.queue.begin());
}

void Queues::CommitStep(Session& session, SampledToken token) {
  session.position = session.position + 1;
  session.rewindable_tokens = 0;
  session.generator->Add(token, *session.record.generation, context_.now);
  Commit(session, /*tokens=*/1, /*rewind=*/0);
  Remove(session, session.queue.begin());
}

void Queues::FinishImportPart(Session& session) {
  Arrival& arrival = *session.front<Arrival>();
  if (!arrival.lacks_last_part()) return CommitArrival(session);
  if (!session.live) return DropAll(session, WasClosed(session.key));
  arrival.Tell(session.MakeAnswer());
  context_.Touch(session);
}

void Queues::CommitArrival(Session& session) {
  Commit(session, /*tokens=*/0, /*rewind=*/0);
  session.front<Arrival>()->Tell(
      session.live ? session.MakeAnswer()
                   : Answer{.epoch = session.record.epoch, .position = session.position});
  Remove(session, session.queue.begin());
}

void Queues::CommitFork(Session& parent) {
  CommitArrival(*parent.front<QueuedFork>()->child);
  Remove(parent, parent.queue.begin());
}

void Queues::FinishExport(Session& session) {
  std::move(session.front<Export>()->on_answered)({.epoch = session.record.epoch,
                                                   .position = session.position,
                                                   .rewindable_tokens = session.rewindable_tokens});
  Remove(session, session.queue.begin());
}

void Queues::Commit(Session& session, int64_t tokens, int64_t rewind) {
  if (!std::exchange(session.has_state, true) && session.live) sessions_.MarkOpened(session);
  session.rolled_back = false;
  store_.Commit(session, tokens, rewind);
}

std::optional<Refusal> Queues::WhyAbandoned(const Session& session, const Work& work) const {
  const auto* append = std::get_if<QueuedAppend>(&work);
  if (append == nullptr) return std::nullopt;
  if (append->is_prompt()) return session.generator->WhyAbandoned(context_.now);
  std::optional<Refusal> why;
  for (const Waiter& waiter : append->waiters) {
    why = waiter.WhyGone(context_.now);
    if (!why) break;
  }
  return why;
}

bool Queues::FrontIsAbandoned(Session& session) const {
  return WhyAbandoned(session, session.queue.front()).has_value();
}

void Queues::DropAbandoned(Session& session) {
  context_.Touch(session);
  auto work = FirstNotRunning(session);
  std::optional<Refusal> why;
  for (; work != session.queue.end(); ++work) {
    why = WhyAbandoned(session, *work);
    if (why) break;
    auto* append = std::get_if<QueuedAppend>(&*work);
    if (append != nullptr) DismissGoneWaiters(session, *append, context_.now);
  }
  if (why) DropWithDependents(session, work, *why);
}

void Queues::DropWithDependents(Session& session, WorkIterator work, const Refusal& refusal) {
  const Refusal earlier = EarlierFailed(refusal);
  work = Drop(session, work, refusal);
  while (work != session.queue.end()) {
    // These two name no position, so they can go ahead as long as there is a state.
    const bool survives = session.live && (std::holds_alternative<Export>(*work) ||
                                           std::holds_alternative<Save>(*work));
    work = survives ? std::next(work) : Drop(session, work, earlier);
  }
}

void Queues::DropAll(Session& session, const Refusal& refusal) {
  context_.Touch(session);
  for (auto work = FirstNotRunning(session); work != session.queue.end();) {
    work = Drop(session, work, refusal);
  }
  const bool generator_is_running = session.running && BelongsToGenerator(session.queue.front());
  if (session.generator != nullptr && !generator_is_running) EndGenerator(session, refusal);
}

void Queues::Fail(const StateStore::Failure& failure) {
  using Scope = StateStore::Failure::Scope;
  const auto& [session, scope, refusal] = failure;
  if (!session->live) return;
  if (scope == Scope::kSession) return End(*session, Reason::kSessionLost);
  if (scope == Scope::kAllWork) return DropAll(*session, refusal);
  if (scope == Scope::kSave) {
    if (session->front<Save>()) Drop(*session, session->queue.begin(), refusal);
  } else if (!session->queue.empty()) {
    DropWithDependents(*session, session->queue.begin(), refusal);
  }
}

Queues::WorkIterator Queues::Drop(Session& session, WorkIterator work, const Refusal& refusal) {
  const bool is_opening = !session.has_state && work == session.queue.begin();
  if (is_opening && session.live) Retire(session, std::nullopt, /*keep_file=*/false);

  const Answer answer = session.MakeAnswer(refusal);
  if (BelongsToGenerator(*work)) {
    EndGenerator(session, refusal);
  } else if (const auto* append = std::get_if<QueuedAppend>(&*work)) {
    for (const Waiter& waiter : append->waiters) waiter.Tell({.answer = answer});
  } else if (auto* request = std::get_if<Export>(&*work)) {
    std::move(request->on_answered)(answer);
  } else if (auto* save = std::get_if<Save>(&*work)) {
    std::move(save->on_answered)(answer);
  } else if (const auto* fork = std::get_if<QueuedFork>(&*work)) {
    Arrival& arrival = *fork->child->front<Arrival>();
    arrival.parent = nullptr;
    arrival.Tell(answer);
    DropAll(*fork->child, EarlierFailed(refusal));
  } else {
    auto& arrival = std::get<Arrival>(*work);
    arrival.Tell(answer);
    if (arrival.parent != nullptr) {
      Remove(*arrival.parent, std::ranges::find_if(arrival.parent->queue, [&](const Work& other) {
        const auto* half = std::get_if<QueuedFork>(&other);
        return half != nullptr && half->child == &session;
      }));
    }
  }
  return Remove(session, work);
}

Queues::WorkIterator Queues::Remove(Session& session, WorkIterator work) {
  context_.Touch(session);
  if (work == session.queue.begin()) {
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
  context_.Touch(session);
}

void Queues::Retire(Session& session, std::optional<Reason> why, bool keep_file) {
  sessions_.End(session, why);
  store_.OnEnded(session, keep_file);
}

void Queues::TouchAllWaiting() {
  const auto touch = [this](Session& session) { context_.Touch(session); };
  generating_.ForEach(touch);
  sessions_.busy().ForEach(touch);
}

void Queues::Settle() {
  do {
    for (const StateStore::Failure& failure : store_.TakeFailures()) Fail(failure);
    while (Session* session = context_.unsettled.front()) Settle(*session);
    store_.Advance();
  } while (!context_.unsettled.empty());
}

void Queues::Settle(Session& session) {
  if (session.running) return session.unsettled.Leave();
  do {
    TendGenerator(session);
  } while (AdvanceWithoutJob(session));
  session.unsettled.Leave();

  if (session.live) {
    if (session.queue.empty()) sessions_.MarkIdle(session);
    const auto* arrival = session.front<Arrival>();
    const bool can_run = store_.Acquire(session, DemandOf(session), !session.turn.linked()) &&
                         (arrival == nullptr || !arrival->awaits_part());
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

  if (const auto* arrival = session.front<Arrival>()) {
    std::optional<Refusal> why = arrival->awaits_part() ? WhyInterrupted(session) : std::nullopt;
    if (arrival->aborted) why = Refuse(Reason::kCancelled, "the import's call ended early");
    if (why) DropWithDependents(session, session.queue.begin(), *why);
    return why.has_value();
  }

  if (auto* save = session.front<Save>()) {
    if (!session.state.saved()) {
      SessionFiles::WantSave(session);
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

  // A job would spend the draft, which a second rewind may still need. Only the append that opens a
  // session must run even if it is empty, to clear the slot. The others wait for the device all the
  // same, so that a state below it always matches its session's position.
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

// For work that would otherwise go on for as long as its client likes.
std::optional<Refusal> Queues::WhyInterrupted(const Session& session) const {
  if (!session.live) return WasClosed(session.key);
  if (context_.stopping) return ShuttingDown();
  if (session.leaving) return Moving(session.key);
  return std::nullopt;
}

void Queues::TendGenerator(Session& session) {
  Generator* generator = session.generator.get();
  if (generator == nullptr || !generator->started()) return;
  FinishReason& finish = session.record.generation->finish;
  if (finish == FinishReason::kUnfinished &&
      CheckContext(context_.ModelOf(session), session.position, 1)) {
    finish = FinishReason::kContextFull;
    store_.files().MarkChanged(session);
  }
  if (finish != FinishReason::kUnfinished) return EndGenerator(session, std::nullopt);

  std::optional<Refusal> why = context_.failure;
  if (!why) why = generator->WhyAbandoned(context_.now);
  if (!why) why = WhyInterrupted(session);
  if (why) {
    if (session.front<Step>()) Remove(session, session.queue.begin());
    return EndGenerator(session, std::move(why));
  }

  if (generator->calls() > 1) generator->DismissGone(session.MakeAnswer(), context_.now);
  // A paused generation has nothing queued, so its session can be moved, saved or expired.
  if (session.queue.empty() && generator->Wanted(context_.limits.max_unsent_tokens)) {
    generator->OnStepQueued(context_.now);
    Push(session, Step{});
  }
}

void Queues::EndGenerator(Session& session, std::optional<Refusal> refusal) {
  const std::unique_ptr<Generator> generator = std::move(session.generator);
  session.generating.Leave();
  --generations_;
  if (refusal)
    return generator->End(session.MakeAnswer(std::move(refusal)), FinishReason::kUnfinished);
  const Generation& generation = *session.record.generation;
  generator->End({.epoch = generation.epoch, .position = generation.end()}, generation.finish);
}

}  // namespace rondo
