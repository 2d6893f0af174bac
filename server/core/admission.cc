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
  if (retry.position == original.position && retry.tokens == original.tokens &&
      retry.draft == original.draft && retry.rewind == original.rewind) {
    return std::nullopt;
  }
  return Refuse(Reason::kBadRequest, "request_id ", Quote(retry.request_id),
                " was already used for ", original.tokens, original.draft ? " draft" : "",
                " tokens at position ", Number(original.position), " with a rewind of ",
                original.rewind);
}

std::optional<Refusal> CheckRewind(const Append& append, const Draft& draft) {
  if (append.rewind <= draft.rewindable) return std::nullopt;
  return Refuse(Reason::kBeyondDraft, "cannot rewind session ", Quote(append.session.id), " by ",
                append.rewind, ": ",
                draft.rewindable == 0
                    ? "it has no draft tokens to take back"
                    : absl::StrCat("its draft has only ", draft.rewindable, " left"));
}

// Whether an append continues from where the session's queue will leave it.
std::optional<Refusal> CheckIsNext(const Session& session, const Append& append) {
  if (append.epoch != session.epoch) return WrongEpoch(session, append.epoch);
  const Session::Outlook next = session.LookAhead();
  // Behind a rewind the old epoch's positions come round again, and so might their duplicates.
  if (next.epoch != session.epoch) {
    return Refuse(Reason::kWrongEpoch, "session ", Quote(session.key.id),
                  " has a rewind queued, whose result will give the next epoch");
  }
  if (append.position != next.position) {
    return Refuse(Reason::kWrongPosition, "session ", Quote(session.key.id), " is at position ",
                  Number(next.position),
                  next.position == session.position ? "" : " with its queued appends", ", not ",
                  Number(append.position));
  }
  if (auto refusal = CheckRewind(append, next.draft)) return refusal;
  const uint64_t start = Number(append.position) - append.rewind;
  if (Number(append.tokens) > std::numeric_limits<uint64_t>::max() - start) {
    return Refuse(Reason::kTooLarge, "the position would overflow 64 bits");
  }
  return std::nullopt;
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
  if (session == nullptr) {
    return append.open ? AdmitOpening(append, waiter, now) : sessions_.WhyGone(append.session);
  }
  if (append.open && session->opening_request != append.request_id) {
    return AlreadyExists(append.session);
  }
  return AdmitTo(*session, append, waiter, now);
}

std::optional<Refusal> Scheduler::AdmitOpening(Append& append, const Waiter& waiter,
                                               absl::Time now) {
  if (auto refusal = CheckRewind(append, Draft())) return refusal;
  if (auto refusal = CheckRoom(nullptr, append)) return refusal;
  auto created = sessions_.Create(append.session, append.request_id);
  if (auto* refusal = std::get_if<Refusal>(&created)) return std::move(*refusal);
  Enqueue(*std::get<Session*>(created), append, waiter, now);
  return std::nullopt;
}

std::optional<Refusal> Scheduler::AdmitTo(Session& session, Append& append, const Waiter& waiter,
                                          absl::Time now) {
  // A retry names the epoch that its original did, which a rewind may have ended since. Nothing
  // queues behind a rewind, so all that is queued is of the present epoch.
  const Epoch epoch = append.open ? session.first_epoch : append.epoch;
  QueuedAppend* queued = epoch == session.epoch ? session.FindQueued(append.request_id) : nullptr;
  if (queued != nullptr) {
    if (auto refusal = CheckSameAppend(append, *queued)) return refusal;
    if (queued->waiters.size() == kMaxWaiters) {
      return Refuse(Reason::kOverloaded, kMaxWaiters, " calls already wait for this append");
    }
    queued->waiters.emplace_back(waiter).MarkRetry();
    return std::nullopt;
  }

  if (const auto* saved = replies_.Find(session.first_epoch, epoch, append.request_id)) {
    if (auto refusal = CheckSameAppend(append, *saved)) return refusal;
    waiter.Tell({.answer = saved->answer, .payload = saved->payload, .replayed = true});
    return std::nullopt;
  }

  // An opening append that gets this far is a retry, and its original has committed.
  std::optional<Refusal> not_next = CheckIsNext(session, append);
  if (append.open ||
      (not_next && session.recent_commits.Contains(epoch, append.request_id, append.position))) {
    return Refuse(Reason::kReplyLost, "request ", Quote(append.request_id),
                  " has committed, but its output has left the cache of reply_cache_bytes (",
                  limits_.reply_cache_bytes, "); the session is at position ",
                  Number(session.position));
  }
  if (not_next) return not_next;
  if (auto refusal = CheckRoom(&session, append)) return refusal;
  Enqueue(session, append, waiter, now);
  return std::nullopt;
}

void Scheduler::Enqueue(Session& session, Append& append, const Waiter& waiter, absl::Time now) {
  // Drawn now rather than at the commit, which could come after a successor has opened.
  const Epoch next_epoch = append.rewind > 0 ? sessions_.NewEpoch() : session.epoch;
  session.queue.emplace_back(QueuedAppend{.request_id = std::move(append.request_id),
                                          .position = append.position,
                                          .tokens = append.tokens,
                                          .draft = append.draft,
                                          .rewind = append.rewind,
                                          .next_epoch = next_epoch,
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
  const ModelPlan& model = models_[append.session.model];
  if (append.tokens >= model.shortest_unsliced &&
      append.tokens > limits_.max_batch_bytes / (model.input_bytes + model.output_bytes)) {
    return Refuse(Reason::kTooLarge, "this model runs an append of ", append.tokens,
                  " tokens as one batch, which would exceed max_batch_bytes (",
                  limits_.max_batch_bytes, ")");
  }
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
  // A client in doubt about a rewind can still close. Epochs only grow, so this range has all of
  // the session's own, and none of an earlier session with its key.
  if (epoch != Epoch{} && (epoch < session.first_epoch || epoch > session.epoch)) {
    return session.MakeAnswer(WrongEpoch(session, epoch));
  }
  sessions_.End(session, Reason::kSessionClosed);
  DropAll(session, sessions_.WhyGone(key));
  Settle(session, now);
  return {};
}

}  // namespace rondo
