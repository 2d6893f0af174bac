#include "server/core/sessions/admission.h"

#include <iterator>
#include <utility>

#include "absl/container/fixed_array.h"
#include "server/core/record.h"
#include "server/core/sessions/checks.h"
#include "server/core/sessions/prefetch.h"

namespace rondo {
namespace {

// A retry names the epoch that its original did, which a rewind may have ended since.
Epoch NamedEpoch(const Session& session, const Append& append) {
  return append.open ? session.record.first_epoch : append.epoch;
}

// An id that comes back with other tokens is a client's bug, which a replay would hide.
std::optional<Refusal> CheckSameAppend(const Append& retry, const auto& original) {
  if (retry.position == original.position && retry.tokens == original.tokens &&
      retry.draft == original.draft && retry.rewind == original.rewind &&
      retry.readout == original.readout) {
    return std::nullopt;
  }
  return Refuse(Reason::kBadRequest, "request_id ", Quote(retry.request_id),
                " was already used for ", original.tokens, original.draft ? " draft" : "",
                " tokens at position ", Number(original.position), " with a rewind of ",
                original.rewind, retry.readout == original.readout ? "" : " and another readout");
}

std::optional<Refusal> CheckSameGeneration(const GenerateCall& retry, uint64_t original) {
  if (DigestOf(retry.prompt, retry.settings) == original) return std::nullopt;
  return Refuse(Reason::kBadRequest, "request_id ", Quote(retry.prompt.request_id),
                " was already used for a generation with another prompt or other settings");
}

std::optional<Refusal> CheckSkip(const GenerateCall& call, int64_t generated) {
  if (call.skip_tokens <= generated) return std::nullopt;
  return Refuse(Reason::kBadRequest, "skip_tokens is ", call.skip_tokens, ", but the session has ",
                generated, " tokens of this generation");
}

// For an import or a fork that finds its session live.
std::optional<Refusal> JoinArrival(Session& session, const std::string& request_id,
                                   OnAnswer& on_answered) {
  if (session.record.opening_request != request_id) return AlreadyExists(session.key);
  auto* arrival = session.front<Arrival>();
  if (arrival == nullptr) {
    std::move(on_answered)(session.MakeAnswer());
    return std::nullopt;
  }
  if (auto refusal = CheckWaiters(arrival->waiters.size())) return refusal;
  arrival->waiters.push_back(std::move(on_answered));
  return std::nullopt;
}

template <typename... Others>
std::optional<Refusal> RefusalIn(std::variant<Others...>& result) {
  auto* refusal = std::get_if<Refusal>(&result);
  return refusal != nullptr ? std::optional(std::move(*refusal)) : std::nullopt;
}

}  // namespace

Admission::Admission(Context& context, SessionTable& sessions, const ReplyCache& replies,
                     Placement& placement, Archive& archive, Mover& mover, Queues& queues)
    : context_(context),
      sessions_(sessions),
      replies_(replies),
      placement_(placement),
      archive_(archive),
      mover_(mover),
      queues_(queues) {}

// Each loop follows one more pointer than the last.
void Admission::PrefetchFor(std::span<const Append> appends) const {
  for (const Append& append : appends) Prefetch(append);
  for (const Append& append : appends) {
    sessions_.PrefetchFind(append.session);
    if (append.payload != nullptr) Prefetch(*append.payload);
  }
  absl::FixedArray<const Session*> sessions(appends.size());
  for (size_t i = 0; i < appends.size(); ++i) {
    sessions[i] = sessions_.Find(appends[i].session);
    if (sessions[i] != nullptr) Prefetch(*sessions[i]);
  }
  for (size_t i = 0; i < appends.size(); ++i) {
    if (sessions[i] == nullptr) continue;
    replies_.PrefetchFind(sessions[i]->replies, appends[i].epoch, appends[i].request_id);
    const SessionRecord& record = sessions[i]->record;
    if (!record.recent_commits.empty()) Prefetch(record.recent_commits[record.oldest_commit]);
  }
}

std::optional<Refusal> Admission::Admit(Append& append, const Waiter& waiter) {
  SessionOrRefusal target = FindTarget(append);
  if (auto refusal = RefusalIn(target)) return refusal;
  Session* session = std::get<Session*>(target);

  if (session != nullptr) {
    if (append.anywhere && !append.open) {
      if (session->rolled_back) return RolledBack(*session);
      append.epoch = session->record.epoch;
      append.position = session->LookAhead().position;
    }
    // Nothing queues behind a rewind, so all that is queued is of the present epoch.
    const Epoch epoch = NamedEpoch(*session, append);
    QueuedAppend* queued = session->FindQueued(append.request_id);
    if (queued != nullptr && epoch == session->record.epoch) {
      if (auto refusal = CheckSameAppend(append, *queued)) return refusal;
      if (auto refusal = CheckWaiters(queued->waiters.size())) return refusal;
      queued->waiters.emplace_back(waiter).MarkRetry();
      return std::nullopt;
    }
    if (const auto saved = replies_.Find(session->replies, epoch, append.request_id)) {
      if (auto refusal = CheckSameAppend(append, *saved)) return refusal;
      waiter.Tell({.answer = saved->answer, .payload = saved->payload, .replayed = true});
      return std::nullopt;
    }
  }
  SessionOrRefusal queued = Enqueue(session, append, &waiter);
  return RefusalIn(queued);
}

std::optional<Refusal> Admission::Admit(const std::shared_ptr<GenerateCall>& call) {
  Append& prompt = call->prompt;
  SessionOrRefusal target = FindTarget(prompt);
  if (auto refusal = RefusalIn(target)) return refusal;
  Session* session = std::get<Session*>(target);

  if (session != nullptr) {
    const Epoch epoch = NamedEpoch(*session, prompt);
    Generator* generator = session->generator.get();
    if (generator != nullptr && !generator->started() &&
        generator->request_id() == prompt.request_id && epoch == session->record.epoch) {
      if (auto refusal = CheckSameGeneration(*call, generator->request_digest())) return refusal;
      if (auto refusal = CheckSkip(*call, 0)) return refusal;
      if (auto refusal = CheckWaiters(generator->calls())) return refusal;
      generator->Attach(call);
      return std::nullopt;
    }
    const std::optional<Generation>& latest = session->record.generation;
    if (latest && latest->request_id == prompt.request_id && latest->epoch == epoch) {
      return Resume(*session, call);
    }
    if (auto refusal = CheckIsNew(*session, prompt)) return refusal;
  } else if (call->skip_tokens > 0) {
    return sessions_.WhyGone(prompt.session);  // Its client has tokens from a session that is gone.
  }

  if (prompt.position == Position{} && prompt.tokens == 0) {
    return Refuse(Reason::kBadRequest, "a generation at position 0 needs a prompt");
  }
  if (auto refusal = CheckSkip(*call, 0)) return refusal;
  if (auto refusal = CheckNoOverflow(prompt.position, prompt.tokens + call->settings.max_tokens)) {
    return refusal;
  }
  SessionOrRefusal queued = Enqueue(session, prompt, /*waiter=*/nullptr);
  if (auto refusal = RefusalIn(queued)) return refusal;
  auto generator = std::make_unique<Generator>(*call, /*started=*/false, context_.now);
  generator->Attach(call);
  queues_.StartGenerator(*std::get<Session*>(queued), std::move(generator));
  return std::nullopt;
}

std::optional<Refusal> Admission::Resume(Session& session,
                                         const std::shared_ptr<GenerateCall>& call) {
  const Generation& generation = *session.record.generation;
  if (auto refusal = CheckSameGeneration(*call, generation.request_digest)) return refusal;
  if (auto refusal = CheckSkip(*call, std::ssize(generation.tokens))) return refusal;
  Generator::Replay(generation, *call);
  if (generation.finish != FinishReason::kUnfinished) {
    call->OnEnded({.epoch = generation.epoch, .position = generation.end()}, generation.finish);
    return std::nullopt;
  }

  if (session.generator != nullptr && session.generator->started()) {
    if (auto refusal = CheckWaiters(session.generator->calls())) return refusal;
    context_.Touch(session);
  } else {
    if (auto refusal = CheckIsNext(session, generation.epoch, generation.end())) return refusal;
    if (auto refusal = CheckRoom(&session)) return refusal;
    queues_.StartGenerator(session,
                           std::make_unique<Generator>(*call, /*started=*/true, context_.now));
  }
  session.generator->Attach(call);
  return std::nullopt;
}

std::optional<Refusal> Admission::Admit(Export& request) {
  SessionOrRefusal found = Find(request.session);
  if (auto refusal = RefusalIn(found)) return refusal;
  Session& session = *std::get<Session*>(found);
  if (auto refusal = CheckRoom(&session)) return refusal;
  queues_.Push(session, std::move(request));
  return std::nullopt;
}

std::optional<Refusal> Admission::Admit(Fork& request) {
  if (context_.failure) return context_.failure;
  if (request.child_id == request.parent.id) {
    return Refuse(Reason::kBadRequest, "session ", Quote(request.child_id),
                  " cannot be its own child");
  }
  SessionKey key = request.parent;
  key.id = request.child_id;
  if (Session* child = sessions_.Find(key)) {
    return JoinArrival(*child, request.request_id, request.on_answered);
  }
  // Before the parent is looked at, since a late retry should hear what became of its child.
  if (auto refusal = sessions_.CheckNew(key, request.request_id)) return refusal;

  SessionOrRefusal found = Find(request.parent);
  if (auto refusal = RefusalIn(found)) return refusal;
  Session& parent = *std::get<Session*>(found);
  if (auto refusal = CheckIsNext(parent, request.epoch, request.position)) return refusal;
  if (auto refusal = CheckRoom(&parent)) return refusal;
  SessionOrRefusal created = Create(key, request.request_id);
  if (auto refusal = RefusalIn(created)) return refusal;

  Session& child = *std::get<Session*>(created);
  child.position = request.position;
  Arrival arrival{.parent = &parent};
  arrival.waiters.push_back(std::move(request.on_answered));
  queues_.Push(child, std::move(arrival));
  queues_.Push(parent, QueuedFork{&child});
  return std::nullopt;
}

std::optional<Refusal> Admission::Admit(Save& request) {
  if (!archive_.has_disk()) {
    return Refuse(Reason::kNoStateDir, "the server was started without --state-dir");
  }
  SessionOrRefusal found = Find(request.session);
  if (auto refusal = RefusalIn(found)) return refusal;
  Session& session = *std::get<Session*>(found);
  if (request.epoch != Epoch{}) {
    if (auto refusal = CheckEpoch(session, request.epoch)) return refusal;
  }
  if (auto refusal = CheckRoom(&session)) return refusal;
  queues_.Push(session, std::move(request));
  return std::nullopt;
}

std::optional<Refusal> Admission::Admit(Import& request) {
  if (context_.failure) return context_.failure;
  if (Session* session = sessions_.Find(request.session)) {
    return JoinArrival(*session, request.request_id, request.on_answered);
  }
  if (auto refusal = CheckRoom(nullptr)) return refusal;
  SessionOrRefusal created = Create(request.session, request.request_id);
  if (auto refusal = RefusalIn(created)) return refusal;

  Session& session = *std::get<Session*>(created);
  session.position = request.position;
  Arrival arrival{.state = std::move(request.state)};
  arrival.waiters.push_back(std::move(request.on_answered));
  queues_.Push(session, std::move(arrival));
  return std::nullopt;
}

std::optional<Refusal> Admission::Admit(Close& request) {
  if (context_.failure) return context_.failure;
  if (context_.frozen) return ShuttingDown();
  const SessionKey& key = request.session;
  if (const std::optional<Append>& successor = request.successor) {
    if (successor->refusal) return successor->refusal;
    if (sessions_.WasOpenedBy(key, successor->request_id)) {
      std::move(request.on_answered)({});
      return std::nullopt;
    }
    if (auto refusal = CheckRoom(nullptr, *successor)) return refusal;
  }
  if (Session* session = sessions_.Find(key)) {
    if (auto refusal = CheckEverIn(*session, request.epoch)) return refusal;
    queues_.End(*session, Reason::kSessionClosed);
  } else if (sessions_.CloseIfLost(key)) {
    archive_.Remove(key);
  } else if (Refusal why = sessions_.WhyGone(key); why.reason != Reason::kSessionClosed) {
    if (!request.successor) return why;
  }
  archive_.AwaitRemoval(key, std::move(request.on_answered));
  return std::nullopt;
}

std::optional<Refusal> Admission::Admit(const Keep& request) {
  SessionOrRefusal found = Find(request.session);
  if (auto refusal = RefusalIn(found)) return refusal;
  Session& session = *std::get<Session*>(found);
  if (auto refusal = CheckEverIn(session, request.epoch)) return refusal;
  if (session.record.kept == request.keep) return std::nullopt;
  if (auto refusal = CheckRoom(nullptr)) return refusal;
  session.record.kept = request.keep;
  archive_.MarkChanged(session);
  context_.Touch(session);
  return std::nullopt;
}

Admission::SessionOrRefusal Admission::Find(const SessionKey& key) const {
  if (context_.failure) return *context_.failure;
  if (Session* session = sessions_.Find(key)) return session;
  return sessions_.WhyGone(key);
}

Admission::SessionOrRefusal Admission::Create(const SessionKey& key,
                                              const std::string& request_id) {
  if (auto refusal = sessions_.CheckNew(key, request_id)) return *std::move(refusal);
  if (auto refusal = archive_.CheckNoOldFile(key)) return *std::move(refusal);
  const std::optional<Berth> berth = placement_.Place(key.model);
  if (!berth) {
    const Limits& limits = context_.limits;
    return Refuse(Reason::kPoolFull, "no tier has room for another session of ",
                  context_.models[key.model].slot_bytes, " bytes: state_pool_bytes is ",
                  limits.state_pool_bytes, ", host_tier_bytes is ", limits.host_tier_bytes,
                  archive_.has_disk()
                      ? absl::StrCat(", and disk_tier_bytes is ", limits.disk_tier_bytes)
                      : ", and there is no --state-dir");
  }
  Session& session = sessions_.Create(key, request_id);
  mover_.Admit(session, *berth);
  return &session;
}

Admission::SessionOrRefusal Admission::FindTarget(const Append& append) const {
  if (context_.failure) return *context_.failure;
  // A lack of memory only matters if the append turns out to be new.
  if (append.refusal && append.refusal->reason != Reason::kOverloaded) return *append.refusal;

  Session* session = sessions_.Find(append.session);
  if (session == nullptr) {
    if (append.open) return session;
    return sessions_.WhyGone(append.session);
  }
  if (append.open && session->record.opening_request != append.request_id) {
    return AlreadyExists(append.session);
  }
  if (append.anywhere) return session;
  if (auto refusal = CheckNotRolledBack(*session, NamedEpoch(*session, append))) return *refusal;
  return session;
}

std::optional<Refusal> Admission::CheckIsNew(const Session& session, const Append& append) const {
  // An opening append that gets this far is a retry, and its original has committed.
  std::optional<Refusal> not_next = CheckIsNext(session, append.epoch, append.position);
  if (!not_next) not_next = CheckRewind(append, session.LookAhead().draft);
  if (append.open || (not_next && RemembersCommit(session.record, append.epoch, append.request_id,
                                                  append.position))) {
    return Refuse(Reason::kReplyLost, "request ", Quote(append.request_id),
                  " has committed, but its reply is no longer saved (reply_cache_bytes is ",
                  context_.limits.reply_cache_bytes, "); the session is at position ",
                  Number(session.position));
  }
  if (not_next) return not_next;
  return CheckNoOverflow(append.position + -append.rewind, append.tokens);
}

Admission::SessionOrRefusal Admission::Enqueue(Session* session, Append& append,
                                               const Waiter* waiter) {
  std::optional<Refusal> refusal =
      session != nullptr ? CheckIsNew(*session, append) : CheckRewind(append, Draft());
  if (!refusal) refusal = CheckRoom(session, append);
  if (refusal) return *std::move(refusal);
  if (session == nullptr) {
    SessionOrRefusal created = Create(append.session, append.request_id);
    if (std::holds_alternative<Refusal>(created)) return created;
    session = std::get<Session*>(created);
  }

  // Drawn now rather than at the commit, which could come after a successor has opened.
  const Epoch epoch = session->record.epoch;
  const Epoch next_epoch = append.rewind > 0 ? sessions_.NewEpoch(epoch) : epoch;
  QueuedAppend queued{.request_id = append.request_id,
                      .position = append.position,
                      .tokens = append.tokens,
                      .draft = append.draft,
                      .may_be_retried = !append.anywhere,
                      .rewind = append.rewind,
                      .readout = append.readout,
                      .next_epoch = next_epoch,
                      .payload = std::move(append.payload),
                      .waiting_since = context_.now};
  if (waiter != nullptr) queued.waiters.push_back(*waiter);
  queues_.Push(*session, std::move(queued));
  return session;
}

std::optional<Refusal> Admission::CheckRoom(const Session* session) const {
  if (context_.stopping) return ShuttingDown();
  const int64_t limit = context_.limits.max_queued_appends_per_session;
  if (session == nullptr || std::ssize(session->queue) < limit) return std::nullopt;
  return Refuse(Reason::kOverloaded, "the session's queue is at max_queued_appends_per_session (",
                limit, ")");
}

std::optional<Refusal> Admission::CheckRoom(const Session* session, const Append& append) const {
  const Limits& limits = context_.limits;
  const ModelPlan& model = context_.models[append.session.model];
  if (append.tokens >= model.shortest_unsliced &&
      append.tokens > limits.max_batch_bytes / (model.input_bytes + model.output_bytes)) {
    return Refuse(Reason::kTooLarge, "this model runs an append of ", append.tokens,
                  " tokens as one batch, which would exceed max_batch_bytes (",
                  limits.max_batch_bytes, ")");
  }
  if (auto refusal = CheckRoom(session)) return refusal;
  if (queues_.queued_appends() >= limits.max_queued_appends) {
    return Refuse(Reason::kOverloaded, "the server's queue is at max_queued_appends (",
                  limits.max_queued_appends, ")");
  }
  return append.refusal;
}

}  // namespace rondo
