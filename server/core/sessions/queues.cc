#include "server/core/sessions/queues.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <variant>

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
               Archive& archive, Mover& mover, Tiering& tiering)
    : context_(context),
      sessions_(sessions),
      replies_(replies),
      batcher_(batcher),
      archive_(archive),
      mover_(mover),
      tiering_(tiering) {}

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
  if (append.phase() == Phase::kPrefill) std::swap(session.berth.slot, session.spare);
  const Epoch named_epoch = std::exchange(record.epoch, append.next_epoch);
  session.position = append.end();
  session.draft = session.draft.After(append);
  RememberCommit(record, named_epoch, append.request_id, append.position);
  MarkChanged(session);

  if (append.is_prompt()) {
    record.generation = session.generator->Start(record.epoch, session.position, append.times);
  } else {
    const Answer answer{.epoch = record.epoch,
                        .position = session.position,
                        .rewindable_tokens = session.draft.rewindable};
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
  session.draft = {};
  session.generator->Add(token, *session.record.generation, context_.now);
  MarkChanged(session);
  Remove(session, session.queue.begin());
}

void Queues::CommitArrival(Session& session) {
  MarkChanged(session);
  session.front<Arrival>()->Tell(
      session.live ? session.MakeAnswer()
                   : Answer{.epoch = session.record.epoch, .position = session.position});
  Remove(session, session.queue.begin());
}

void Queues::CommitFork(Session& parent) {
  Session& child = *parent.front<QueuedFork>()->child;
  if (child.berth.in_transit) mover_.Restore(child);
  CommitArrival(child);
  Remove(parent, parent.queue.begin());
}

void Queues::FinishExport(Session& session) {
  std::move(session.front<Export>()->on_answered)(
      {.epoch = session.record.epoch, .position = session.position});
  Remove(session, session.queue.begin());
}

void Queues::MarkChanged(Session& session) {
  session.has_state = true;
  session.rolled_back = false;
  archive_.MarkChanged(session);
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
  if (!why) return;

  const Refusal earlier = EarlierFailed(*why);
  work = Drop(session, work, *why);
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

void Queues::DropSave(Session& session, const Refusal& refusal) {
  if (session.front<Save>()) Drop(session, session.queue.begin(), refusal);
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
  if (work == session.queue.begin()) batcher_.Release(session);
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
  archive_.OnEnded(session, keep_file);
  session.resting.Leave();
}

void Queues::TouchGenerations() {
  generating_.ForEach([this](Session& session) { context_.Touch(session); });
}

void Queues::Settle() {
  do {
    while (Session* session = context_.unsettled.front()) Settle(*session);
    tiering_.Advance();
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
    if (tiering_.Prepare(session)) batcher_.Add(session);
    return;
  }
  session.turn.Leave();
  if (session.on_errand() || (session.disk_lane && archive_.captured(session))) return;
  mover_.Release(session);
  archive_.OnDestroyed(session);
  sessions_.Destroy(session);
}

bool Queues::AdvanceWithoutJob(Session& session) {
  if (auto* save = session.front<Save>()) {
    session.save_wanted = !session.saved();
    if (session.save_wanted) return false;
    std::move(save->on_answered)(session.MakeAnswer());
    Remove(session, session.queue.begin());
    return true;
  }

  // A job would spend the draft, which a second rewind may still need. Only the append that opens a
  // session must run even if it is empty, to clear the slot. The others wait for the device all the
  // same, so that a state below it always matches its session's position.
  const auto* append = session.front<QueuedAppend>();
  if (append == nullptr || append->tokens > 0 || !session.has_state ||
      session.tier != Tier::kDevice || session.on_errand()) {
    return false;
  }
  if (FrontIsAbandoned(session)) {
    DropAbandoned(session);
  } else {
    CommitAppend(session);
  }
  return true;
}

void Queues::TendGenerator(Session& session) {
  Generator* generator = session.generator.get();
  if (generator == nullptr || !generator->started()) return;
  if (session.record.generation->finish != FinishReason::kUnfinished) {
    return EndGenerator(session, std::nullopt);
  }

  std::optional<Refusal> why = context_.failure;
  if (!why) why = generator->WhyAbandoned(context_.now);
  if (!why && !session.live) {
    why = Refuse(Reason::kSessionClosed, "session ", Quote(session.key.id), " was closed");
  }
  if (!why && context_.stopping) why = ShuttingDown();
  if (!why && session.leaving) why = Moving(session.key);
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
