// The admission of appends and generations.

#include <iterator>
#include <utility>

#include "absl/container/fixed_array.h"
#include "server/core/input_digest.h"
#include "server/core/record.h"
#include "server/core/scheduling/admission.h"
#include "server/core/scheduling/checks.h"
#include "server/core/sessions/prefetch.h"

namespace rondo {
namespace {

// A retry names the epoch that its original did, which a rewind may have ended since.
Epoch NamedEpoch(const Session& session, const Append& append) {
  return append.open ? session.record.first_epoch : append.epoch;
}

// An id that comes back with other tokens is a client's bug, which a replay would hide.
std::optional<Refusal> CheckSameAppend(const Append& retry, const AppendSignature& original) {
  if (retry.position == original.position && retry.tokens == original.tokens &&
      retry.draft == original.draft && retry.rewind == original.rewind &&
      retry.readout == original.readout) {
    if (!InputsDiffer(retry.input_digest, original.input_digest)) return std::nullopt;
    return Refuse(Reason::kBadRequest, "request_id ", Quote(retry.request_id),
                  " was already used for tokens with other values");
  }
  return Refuse(Reason::kBadRequest, "request_id ", Quote(retry.request_id),
                " was already used for ", original.tokens, original.draft ? " draft" : "",
                " tokens at position ", Number(original.position), " with a rewind of ",
                original.rewind, retry.readout == original.readout ? "" : " and another readout");
}

std::optional<Refusal> CheckSameGeneration(const GenerateCall& retry, uint64_t original) {
  if (HasDigest(retry.prompt, retry.settings, original)) return std::nullopt;
  return Refuse(Reason::kBadRequest, "request_id ", Quote(retry.prompt.request_id),
                " was already used for a generation with another prompt or other settings");
}

std::optional<Refusal> CheckSkip(const GenerateCall& call, int64_t generated) {
  if (call.skip_tokens <= generated) return std::nullopt;
  return Refuse(Reason::kBadRequest, "skip_tokens is ", call.skip_tokens, ", but the session has ",
                generated, " tokens of this generation");
}

}  // namespace

// Each loop prefetches what the next one dereferences.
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
    if (append.implicit_position && !append.open) {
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
      if (auto refusal = CheckSameAppend(append, saved->request)) return refusal;
      waiter.Respond({.answer = saved->answer, .payload = saved->payload, .replayed = true});
      return std::nullopt;
    }
  }
  SessionOrRefusal queued = Enqueue(session, append, &waiter);
  return RefusalIn(queued);
}

std::optional<Refusal> Admission::Admit(const std::shared_ptr<GenerateCall>& call) {
  Append& prompt = call->prompt;
  if (prompt.session.id.empty()) prompt.open = true;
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
      generator->Attach(call, *session);
      return std::nullopt;
    }
    const std::optional<Generation>& latest = session->record.generation;
    if (latest && latest->request_id == prompt.request_id && latest->epoch == epoch) {
      return Resume(*session, call);
    }
    if (auto refusal = CheckIsNew(*session, prompt)) return refusal;
  } else if (call->skip_tokens > 0 && !prompt.session.id.empty()) {
    // The client has already had tokens from this session.
    return sessions_.WhyGone(prompt.session);
  }
  return StartGeneration(session, call);
}

std::optional<Refusal> Admission::StartGeneration(Session* session,
                                                  const std::shared_ptr<GenerateCall>& call) {
  Append& prompt = call->prompt;
  if (prompt.position == Position{} && prompt.tokens == 0) {
    return Refuse(Reason::kBadRequest, "a generation at position 0 needs a prompt");
  }
  if (auto refusal = CheckSkip(*call, 0)) return refusal;
  if (auto refusal = CheckNoOverflow(prompt.position, prompt.tokens + call->settings.max_tokens)) {
    return refusal;
  }
  const ModelPlan& model = context_.models[prompt.session.model];
  if (auto refusal = CheckContext(model, prompt.position, prompt.tokens + 1)) return refusal;
  SessionOrRefusal queued = Enqueue(session, prompt, /*waiter=*/nullptr);
  if (auto refusal = RefusalIn(queued)) return refusal;
  session = std::get<Session*>(queued);
  queues_.StartGenerator(*session,
                         std::make_unique<Generator>(prompt, call->settings, context_.now));
  session->generator->Attach(call, *session);
  return std::nullopt;
}

std::optional<Refusal> Admission::Resume(Session& session,
                                         const std::shared_ptr<GenerateCall>& call) {
  const Generation& generation = *session.record.generation;
  if (auto refusal = CheckSameGeneration(*call, generation.request_digest)) return refusal;
  if (auto refusal = CheckSkip(*call, std::ssize(generation.tokens))) return refusal;
  Generator::Replay(generation, *call);
  if (generation.finish != FinishReason::kUnfinished) {
    Generator::Finish(generation, /*cached_tokens=*/0, *call);
    return std::nullopt;
  }

  if (session.generator != nullptr && session.generator->started()) {
    if (auto refusal = CheckWaiters(session.generator->calls())) return refusal;
    context_.MarkDirty(session);
  } else {
    if (auto refusal = CheckIsNext(session, generation.epoch, generation.end())) return refusal;
    if (auto refusal = CheckRoom(&session)) return refusal;
    queues_.ResumeGenerator(session, *call);
  }
  session.generator->Attach(call, session);
  return std::nullopt;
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
  if (append.implicit_position) return session;
  if (auto refusal = CheckNotRolledBack(*session, NamedEpoch(*session, append))) return *refusal;
  return session;
}

std::optional<Refusal> Admission::CheckIsNew(const Session& session, const Append& append) const {
  // An opening append that gets this far is a retry, and its original has committed.
  std::optional<Refusal> not_next = CheckIsNext(session, append.epoch, append.position);
  if (!not_next) not_next = CheckRewind(append, session.LookAhead().rewindable_tokens);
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
      session != nullptr ? CheckIsNew(*session, append) : CheckRewind(append, 0);
  if (!refusal) refusal = CheckRoom(session, append);
  if (refusal) return *std::move(refusal);
  if (session == nullptr) {
    SessionOrRefusal created = Create(append.session, append.request_id);
    if (std::holds_alternative<Refusal>(created)) return created;
    session = std::get<Session*>(created);
  }

  QueuedAppend queued{append.signature()};
  queued.may_be_retried = !append.implicit_position;
  queued.outsized = append.outsized;
  // Chosen now, since by the commit another session may have opened with this key.
  const Epoch epoch = session->record.epoch;
  queued.next_epoch = append.rewind > 0 ? sessions_.NewEpoch(epoch) : epoch;
  queued.payload = std::move(append.payload);
  queued.waiting_since = context_.now;
  if (waiter != nullptr) queued.waiters.push_back(*waiter);
  queues_.Push(*session, std::move(queued));
  return session;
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
  if (append.tokens > 0) {
    const Position start = append.position + -append.rewind;
    if (auto refusal = CheckContext(model, start, append.tokens)) return refusal;
  }
  if (auto refusal = CheckRoom(session)) return refusal;
  if (queues_.queued_appends() >= limits.max_queued_appends) {
    return Refuse(Reason::kOverloaded, "the server's queue is at max_queued_appends (",
                  limits.max_queued_appends, ")");
  }
  return append.refusal;
}

}  // namespace rondo
