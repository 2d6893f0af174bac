// The admission of requests that create, copy, save or end a session.

#include <iterator>
#include <utility>

#include "server/core/scheduling/admission.h"
#include "server/core/scheduling/checks.h"
#include "server/core/sequence.h"

namespace rondo {
namespace {

// For an import or a fork that finds its session live.
std::optional<Refusal> JoinIncoming(Session& session, const std::string& request_id,
                                    OnAnswer& on_answered) {
  if (session.record.opening_request != request_id) return AlreadyExists(session.key);
  auto* incoming = session.front<IncomingState>();
  if (incoming == nullptr) {
    std::move(on_answered)(session.MakeAnswer());
    return std::nullopt;
  }
  if (auto refusal = CheckWaiters(incoming->waiters.size())) return refusal;
  incoming->waiters.push_back(std::move(on_answered));
  return std::nullopt;
}

// For a later part of an export.
std::optional<Refusal> CheckStillSealed(const Session& session, int64_t sealed,
                                        const Export& part) {
  if (auto refusal = CheckEverIn(session, part.epoch)) return refusal;
  if (auto refusal = CheckNotRolledBack(session, part.epoch)) return refusal;
  if (part.pages.first + part.pages.count <= sealed) return std::nullopt;
  return Refuse(Reason::kBadRequest, "session ", Quote(session.key.id), " has only ", sealed,
                " sealed pages");
}

Refusal UploadEnded(const SessionKey& key) {
  return Refuse(Reason::kCancelled, "this import of session ", Quote(key.id),
                " has failed, or a retry has taken it over");
}

}  // namespace

Admission::Admission(Context& context, Directory& directory, SessionTable& sessions,
                     const ReplyCache& replies, StateStore& store, Queues& queues)
    : context_(context),
      directory_(directory),
      sessions_(sessions),
      replies_(replies),
      store_(store),
      queues_(queues) {}

std::optional<Refusal> Admission::Admit(Export& request) {
  SessionOrRefusal found = Find(request.session);
  if (auto refusal = RefusalIn(found)) return refusal;
  Session& session = *std::get<Session*>(found);
  if (request.state == nullptr) {
    if (auto refusal = CheckStillSealed(session, context_.PageCountsOf(session).sealed, request)) {
      return refusal;
    }
  }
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
    return JoinIncoming(*child, request.request_id, request.on_answered);
  }
  // Before the parent is looked at, since a late retry should hear what became of its child.
  if (auto refusal = sessions_.CheckNew(key, request.request_id)) return refusal;

  SessionOrRefusal found = Find(request.parent);
  if (auto refusal = RefusalIn(found)) return refusal;
  Session& parent = *std::get<Session*>(found);
  if (auto refusal = CheckIsNext(parent, request.epoch, request.position)) return refusal;
  if (auto refusal = CheckRoom(&parent)) return refusal;
  SessionOrRefusal created = Create(key, request.request_id, &parent);
  if (auto refusal = RefusalIn(created)) return refusal;

  Session& child = *std::get<Session*>(created);
  child.position = request.position;
  IncomingState incoming{.parent = &parent};
  incoming.waiters.push_back(std::move(request.on_answered));
  queues_.Push(child, std::move(incoming));
  queues_.Push(parent, QueuedFork{&child});
  return std::nullopt;
}

std::optional<Refusal> Admission::Admit(Save& request) {
  if (!store_.files().has_disk()) {
    return Refuse(Reason::kNoStateDir, "the server has no state folder: see --state-dir");
  }
  SessionOrRefusal found = Find(request.session);
  if (auto refusal = RefusalIn(found)) return refusal;
  Session& session = *std::get<Session*>(found);
  if (request.epoch != Epoch{}) {
    if (auto refusal = CheckEpoch(session, request.epoch)) return refusal;
  }
  if (auto refusal = CheckRoom(&session)) return refusal;
  if (!std::exchange(session.record.saved_by_client, true)) store_.files().MarkChanged(session);
  queues_.Push(session, std::move(request));
  return std::nullopt;
}

std::optional<Refusal> Admission::Admit(Import& request) {
  if (context_.failure) return context_.failure;
  if (Session* session = sessions_.Find(request.session)) {
    auto* incoming = session->front<IncomingState>();
    const bool is_uploading = incoming != nullptr && incoming->lacks_last_part() &&
                              session->record.opening_request == request.request_id;
    if (is_uploading) return Continue(*session, *incoming, request);
    return JoinIncoming(*session, request.request_id, request.on_answered);
  }
  if (request.pages.first > 0) return UploadEnded(request.session);
  const ModelPlan& model = context_.models[request.session.model];
  if (auto refusal = CheckContext(model, request.position, 0)) return refusal;
  if (auto refusal = CheckRoom(nullptr)) return refusal;
  SessionOrRefusal created = Create(request.session, request.request_id);
  if (auto refusal = RefusalIn(created)) return refusal;

  Session& session = *std::get<Session*>(created);
  session.position = request.position;
  IncomingState incoming;
  incoming.Receive(request);
  queues_.Push(session, std::move(incoming));
  return std::nullopt;
}

std::optional<Refusal> Admission::Continue(Session& session, IncomingState& incoming,
                                           Import& part) {
  if (part.position != session.position) {
    return Refuse(Reason::kBadRequest, "request_id ", Quote(part.request_id),
                  " was already used for a state at position ", Number(session.position));
  }
  const bool is_next = part.upload == incoming.upload && part.pages.first == incoming.next_page;
  if (!is_next && part.pages.first > 0) return UploadEnded(session.key);
  if (!incoming.awaits_part()) {
    return Refuse(Reason::kOverloaded, "a part of an earlier import of session ",
                  Quote(session.key.id), " is still on its way to the device");
  }
  incoming.Receive(part);
  context_.MarkDirty(session);
  return std::nullopt;
}

void Admission::Admit(const AbortImport& request) {
  Session* session = sessions_.Find(request.session);
  auto* incoming = session != nullptr ? session->front<IncomingState>() : nullptr;
  if (incoming == nullptr || !incoming->lacks_last_part() || incoming->upload != request.upload)
    return;
  incoming->aborted = true;
  context_.MarkDirty(*session);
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
    const Session* live = sessions_.Find(key);
    const std::string opening =
        live != nullptr ? live->record.opening_request : directory_.LostOpening(key);
    if (!opening.empty() && OpensSequence(successor->request_id) && !OpensSequence(opening)) {
      return Refuse(
          Reason::kSessionExists, "session ", Quote(key.id),
          " is not a sequence, so a start does not replace it: close it, or use another id");
    }
    if (auto refusal = CheckRoom(nullptr, *successor)) return refusal;
  }
  if (Session* session = sessions_.Find(key)) {
    if (auto refusal = CheckEverIn(*session, request.epoch)) return refusal;
    queues_.End(*session, Reason::kSessionClosed);
  } else if (directory_.CloseIfLost(key)) {
    store_.files().Remove(key);
  } else if (Refusal why = sessions_.WhyGone(key); why.reason != Reason::kSessionClosed) {
    if (!request.successor) return why;
  }
  store_.files().AwaitRemoval(key, std::move(request.on_answered));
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
  store_.files().MarkChanged(session);
  context_.MarkDirty(session);
  return std::nullopt;
}

Admission::SessionOrRefusal Admission::Find(const SessionKey& key) const {
  if (context_.failure) return *context_.failure;
  if (Session* session = sessions_.Find(key)) return session;
  return sessions_.WhyGone(key);
}

Admission::SessionOrRefusal Admission::Create(const SessionKey& key, const std::string& request_id,
                                              const Session* parent) {
  if (auto refusal = sessions_.CheckNew(key, request_id)) return *std::move(refusal);
  if (auto refusal = store_.files().CheckNoOldFile(key)) return *std::move(refusal);
  while (true) {
    std::optional<Refusal> full = sessions_.CheckLimits(key);
    if (!full && key.id.empty()) {
      if (auto refusal = store_.CheckSessionless(key)) return *std::move(refusal);
      Session& call = sessions_.Create(key, request_id);
      StateStore::AddSessionless(call);
      return &call;
    }
    if (!full) {
      if (std::optional<Allocation> allocation = store_.Reserve(key.model)) {
        Session& session = sessions_.Create(key, request_id);
        store_.Add(session, *std::move(allocation));
        return &session;
      }
      full = NoRoomToOpen(key.model);
    }
    const bool is_quota = full->reason == Reason::kQuotaExceeded;
    Session* stale = sessions_.FindStale(is_quota ? &key.owner : nullptr, parent);
    if (stale == nullptr) return *std::move(full);
    queues_.End(*stale, Reason::kSessionExpired);
    queues_.Settle();
  }
}

bool Admission::Advance() {
  Session* session = context_.awaiting_cache.front();
  if (session == nullptr) return false;
  if (std::optional<Allocation> allocation = store_.Reserve(session->key.model)) {
    if (!allocation->has_room()) return false;
    store_.Add(*session, *std::move(allocation));
    context_.MarkDirty(*session);
    if (Session* parent = session->forking_parent()) context_.MarkDirty(*parent);
  } else if (Session* stale = sessions_.FindStale(/*owner=*/nullptr, /*except=*/nullptr)) {
    queues_.End(*stale, Reason::kSessionExpired);
  } else {
    queues_.DropFront(*session, NoRoomToOpen(session->key.model));
  }
  return true;
}

Refusal Admission::NoRoomToOpen(int model) const {
  return store_.NoRoom(
      absl::StrCat("another session of ", context_.models[model].slot_bytes, " bytes"));
}

std::optional<Refusal> Admission::CheckRoom(const Session* session) const {
  if (context_.stopping) return ShuttingDown();
  const int64_t limit = context_.limits.max_queued_appends_per_session;
  if (session == nullptr || std::ssize(session->queue) < limit) return std::nullopt;
  return Refuse(Reason::kOverloaded, "the session's queue is at max_queued_appends_per_session (",
                limit, ")");
}

}  // namespace rondo
