// The part of Queues that fails work: because its callers have left, or because it cannot run.
#include <algorithm>
#include <iterator>
#include <utility>
#include <variant>

#include "server/core/scheduling/queues.h"

namespace rondo {
namespace {

std::list<Work>::iterator FirstNotRunning(Session& session) {
  return std::next(session.queue.begin(), session.running);
}

bool BelongsToGenerator(const Work& work) {
  const auto* append = std::get_if<QueuedAppend>(&work);
  return append != nullptr ? append->is_prompt() : std::holds_alternative<Step>(work);
}

Refusal EarlierFailed(const Refusal& cause) {
  return Refuse(Reason::kEarlierAppendFailed,
                "an earlier request to this session failed: ", cause.message);
}

// Answers the callers that have cancelled or timed out, of an append that others still wait for.
void AnswerAbandonedWaiters(Session& session, QueuedAppend& append, absl::Time now) {
  if (append.is_prompt()) return session.generator->EndAbandonedCalls(session.MakeAnswer(), now);
  absl::erase_if(append.waiters, [&](const Waiter& waiter) {
    const std::optional<Refusal> why = waiter.WhyCallerLeft(now);
    if (why) waiter.Respond({.answer = session.MakeAnswer(why)});
    return why.has_value();
  });
}

}  // namespace

std::optional<Refusal> Queues::WhyAbandoned(const Session& session, const Work& work) const {
  const auto* append = std::get_if<QueuedAppend>(&work);
  if (append == nullptr) return std::nullopt;
  if (append->is_prompt()) return session.generator->WhyAbandoned(context_.now);
  std::optional<Refusal> why;
  for (const Waiter& waiter : append->waiters) {
    why = waiter.WhyCallerLeft(context_.now);
    if (!why) break;
  }
  return why;
}

bool Queues::FrontIsAbandoned(Session& session) const {
  return WhyAbandoned(session, session.queue.front()).has_value();
}

void Queues::DropAbandoned(Session& session) {
  context_.MarkDirty(session);
  auto work = FirstNotRunning(session);
  std::optional<Refusal> why;
  for (; work != session.queue.end(); ++work) {
    why = WhyAbandoned(session, *work);
    if (why) break;
    auto* append = std::get_if<QueuedAppend>(&*work);
    if (append != nullptr) AnswerAbandonedWaiters(session, *append, context_.now);
  }
  if (why) DropWithDependents(session, work, *why);
}

void Queues::DropFront(Session& session, const Refusal& refusal) {
  DropWithDependents(session, session.queue.begin(), refusal);
}

void Queues::DropWithDependents(Session& session, WorkIterator work, const Refusal& refusal) {
  if (auto* step = std::get_if<Step>(&*work); step != nullptr && step->tokens() > 1) {
    // Try the step again without its guesses, which may be all that does not fit.
    *step = {.ids = {step->ids.front()}};
    return context_.MarkDirty(session);
  }
  const Refusal earlier = EarlierFailed(refusal);
  work = Drop(session, work, refusal);
  while (work != session.queue.end()) {
    // Exports and saves name no position, so they can go ahead as long as there is a state.
    const bool survives = session.live && (std::holds_alternative<Export>(*work) ||
                                           std::holds_alternative<Save>(*work));
    work = survives ? std::next(work) : Drop(session, work, earlier);
  }
}

void Queues::DropAll(Session& session, const Refusal& refusal) {
  context_.MarkDirty(session);
  for (auto work = FirstNotRunning(session); work != session.queue.end();) {
    work = Drop(session, work, refusal);
  }
  const bool generator_is_running =
      session.running > 0 && BelongsToGenerator(session.queue.front());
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
    // A step that ran ahead can outlast its generator.
    if (session.generator != nullptr) EndGenerator(session, refusal);
  } else if (const auto* append = std::get_if<QueuedAppend>(&*work)) {
    for (const Waiter& waiter : append->waiters) waiter.Respond({.answer = answer});
  } else if (auto* request = std::get_if<Export>(&*work)) {
    std::move(request->on_answered)(answer);
  } else if (auto* save = std::get_if<Save>(&*work)) {
    std::move(save->on_answered)(answer);
  } else if (const auto* fork = std::get_if<QueuedFork>(&*work)) {
    IncomingState& incoming = *fork->child->front<IncomingState>();
    incoming.parent = nullptr;
    incoming.Respond(answer);
    DropAll(*fork->child, EarlierFailed(refusal));
  } else {
    auto& incoming = std::get<IncomingState>(*work);
    incoming.Respond(answer);
    if (incoming.parent != nullptr) {
      Remove(*incoming.parent, std::ranges::find_if(incoming.parent->queue, [&](const Work& other) {
        const auto* half = std::get_if<QueuedFork>(&other);
        return half != nullptr && half->child == &session;
      }));
    }
  }
  return Remove(session, work);
}

}  // namespace rondo
