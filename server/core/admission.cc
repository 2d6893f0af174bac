// The scheduler's way in: whether a request is new, a retry or a mistake, and whether it fits.

#include <iterator>
#include <limits>
#include <utility>
#include <variant>

#include "server/core/scheduler.h"

namespace rondo {
namespace {

uint64_t Number(auto position_or_epoch) { return static_cast<uint64_t>(position_or_epoch); }

Refusal AlreadyExists(const SessionKey& key) {
  return Refuse(Reason::kSessionExists, "session ", Quote(key.id), " already exists");
}

Refusal WrongEpoch(const Session& session, Epoch epoch) {
  return Refuse(Reason::kWrongEpoch, "session ", Quote(session.key.id), " is in epoch ",
                Number(session.epoch), ", not ", Number(epoch));
}

// An id that comes back with other tokens is a client's bug, which a replay would hide.
std::optional<Refusal> CheckSameAppend(const Append& retry, const auto& original) {
  if (retry.position == original.position && retry.tokens == original.tokens) return std::nullopt;
  return Refuse(Reason::kBadRequest, "request_id ", Quote(retry.request_id),
                " was already used for ", original.tokens, " tokens at position ",
                Number(original.position));
}

}  // namespace

void Scheduler::Submit(const std::shared_ptr<AppendCall>& call, absl::Time now) {
  const size_t count = call->appends.size();
  call->outcomes.resize(count);
  // The extra one keeps the call ours until the loop is over.
  call->unanswered_ = count + 1;
  for (size_t index = 0; index < count; ++index) {
    Append& append = call->appends[index];
    const Waiter waiter(call, index);
    if (std::optional<Refusal> refusal = Admit(append, waiter, now)) {
      const Session* session = sessions_.Find(append.session);
      waiter.Tell({.answer = session != nullptr ? session->MakeAnswer(std::move(refusal))
                                                : Answer{.refusal = std::move(refusal)}});
    }
    append.payload.reset();
  }
  if (--call->unanswered_ == 0) call->OnAnswered();
}

std::optional<Refusal> Scheduler::Admit(Append& append, const Waiter& waiter, absl::Time now) {
  if (failure_) return failure_;
  // A lack of memory only matters if the append turns out to be new.
  if (append.refusal && append.refusal->reason != Reason::kOverloaded) return append.refusal;

  Session* session = sessions_.Find(append.session);
  if (append.open) {
    if (session == nullptr) return AdmitOpening(append, waiter, now);
    if (session->opening_request != append.request_id) return AlreadyExists(append.session);
  } else {
    if (session == nullptr) return sessions_.WhyGone(append.session);
    if (session->epoch != append.epoch) return WrongEpoch(*session, append.epoch);
  }
  return AdmitTo(*session, append, waiter, now);
}

std::optional<Refusal> Scheduler::AdmitOpening(Append& append, const Waiter& waiter,
                                               absl::Time now) {
  if (auto refusal = CheckRoom(nullptr, append)) return refusal;
  auto created = sessions_.Create(append.session, append.request_id);
  if (auto* refusal = std::get_if<Refusal>(&created)) return std::move(*refusal);
  Enqueue(*std::get<Session*>(created), append, waiter, now);
  return std::nullopt;
}

std::optional<Refusal> Scheduler::AdmitTo(Session& session, Append& append, const Waiter& waiter,
                                          absl::Time now) {
  if (QueuedAppend* queued = session.FindQueued(append.request_id)) {
    if (auto refusal = CheckSameAppend(append, *queued)) return refusal;
    if (queued->waiters.size() == kMaxWaiters) {
      return Refuse(Reason::kOverloaded, kMaxWaiters, " calls already wait for this append");
    }
    queued->waiters.emplace_back(waiter).MarkRetry();
    return std::nullopt;
  }

  if (const ReplyCache::Reply* saved = replies_.Find(session.epoch, append.request_id)) {
    if (auto refusal = CheckSameAppend(append, *saved)) return refusal;
    waiter.Tell({.answer = {.epoch = session.epoch, .position = saved->position + saved->tokens},
                 .payload = saved->payload,
                 .replayed = true});
    return std::nullopt;
  }

  // An opening append that gets this far is a retry, and its original has committed.
  const Position next = session.NextPosition();
  if (append.open || (append.position != next &&
                      session.recent_commits.Contains(append.request_id, append.position))) {
    return Refuse(Reason::kReplyLost, "request ", Quote(append.request_id),
                  " has committed, but its output has left the cache of reply_cache_bytes (",
                  limits_.reply_cache_bytes, "); the session is at position ",
                  Number(session.position));
  }
  if (append.position != next) {
    return Refuse(Reason::kWrongPosition, "session ", Quote(session.key.id), " is at position ",
                  Number(next), next == session.position ? "" : " with its queued appends",
                  ", not ", Number(append.position));
  }
  if (Number(append.tokens) > std::numeric_limits<uint64_t>::max() - Number(next)) {
    return Refuse(Reason::kTooLarge, "the position would overflow 64 bits");
  }
  if (auto refusal = CheckRoom(&session, append)) return refusal;
  Enqueue(session, append, waiter, now);
  return std::nullopt;
}

void Scheduler::Enqueue(Session& session, Append& append, const Waiter& waiter, absl::Time now) {
  session.queue.emplace_back(QueuedAppend{.request_id = std::move(append.request_id),
                                          .position = append.position,
                                          .tokens = append.tokens,
                                          .payload = std::move(append.payload),
                                          .waiters = {waiter},
                                          .waiting_since = now});
  ++queued_appends_;
  Settle(session, now);
}

std::optional<Refusal> Scheduler::CheckRoom(const Session* session) const {
  if (stopping_) return Refuse(Reason::kShuttingDown, "the server is shutting down");
  if (session != nullptr && std::ssize(session->queue) >= limits_.max_queued_appends_per_session) {
    return Refuse(Reason::kOverloaded, "the session's queue is at max_queued_appends_per_session (",
                  limits_.max_queued_appends_per_session, ")");
  }
  return std::nullopt;
}

std::optional<Refusal> Scheduler::CheckRoom(const Session* session, const Append& append) const {
  if (auto refusal = CheckRoom(session)) return refusal;
  if (queued_appends_ >= limits_.max_queued_appends) {
    return Refuse(Reason::kOverloaded, "the server's queue is at max_queued_appends (",
                  limits_.max_queued_appends, ")");
  }
  return append.refusal;
}

void Scheduler::Cancel(AppendCall& call, absl::Time now) {
  if (call.unanswered_ == 0) return;
  call.cancelled_ = true;
  for (const Append& append : call.appends) {
    if (Session* session = sessions_.Find(append.session)) {
      DropAbandoned(*session, now);
      Settle(*session, now);
    }
  }
}

void Scheduler::Submit(Export request, absl::Time now) {
  Answer answer = Describe(request.session);
  Session* session = sessions_.Find(request.session);
  if (!answer.refusal) answer.refusal = CheckRoom(session);
  if (answer.refusal) return std::move(request.on_answered)(std::move(answer));
  session->queue.emplace_back(std::move(request));
  Settle(*session, now);
}

Answer Scheduler::Submit(Import request, absl::Time now) {
  if (failure_) return {.refusal = failure_};
  if (const Session* session = sessions_.Find(request.session)) {
    if (session->opening_request == request.request_id) return session->MakeAnswer();
    return session->MakeAnswer(AlreadyExists(request.session));
  }
  if (auto refusal = CheckRoom(nullptr)) return {.refusal = std::move(refusal)};
  auto created = sessions_.Create(request.session, request.request_id);
  if (auto* refusal = std::get_if<Refusal>(&created)) return {.refusal = std::move(*refusal)};

  Session& session = *std::get<Session*>(created);
  session.position = request.position;
  session.queue.emplace_back(std::move(request));
  Settle(session, now);
  return session.MakeAnswer();
}

Answer Scheduler::Describe(const SessionKey& key) const {
  if (failure_) return {.refusal = failure_};
  const Session* session = sessions_.Find(key);
  return session != nullptr ? session->MakeAnswer() : Answer{.refusal = sessions_.WhyGone(key)};
}

Answer Scheduler::Close(const SessionKey& key, Epoch epoch, absl::Time now) {
  Answer answer = Describe(key);
  if (answer.refusal) return answer.refusal->reason == Reason::kSessionClosed ? Answer{} : answer;

  Session& session = *sessions_.Find(key);
  if (epoch != Epoch{} && epoch != session.epoch) {
    return session.MakeAnswer(WrongEpoch(session, epoch));
  }
  sessions_.End(session, Reason::kSessionClosed);
  DropAll(session, sessions_.WhyGone(key));
  Settle(session, now);
  return {};
}

}  // namespace rondo
