#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>

#include "server/core/directory/directory.h"
#include "server/core/directory/session_table.h"
#include "server/core/generate.h"
#include "server/core/request.h"
#include "server/core/scheduling/queues.h"
#include "server/core/sessions/context.h"
#include "server/core/sessions/reply_cache.h"
#include "server/core/state/state_store.h"

namespace rondo {

// Admission control: whether a request is new, a retry or a mistake, and whether it fits.
//
// Each Admit either accepts the request, and sees to it that its caller is answered, or returns a
// refusal. admit_tokens.cc has appends and generations, and admit_sessions.cc the rest.
class Admission {
 public:
  Admission(Context& context, Directory& directory, SessionTable& sessions,
            const ReplyCache& replies, StateStore& store, Queues& queues);

  std::optional<Refusal> Admit(Append& append, const Waiter& waiter);
  std::optional<Refusal> Admit(const std::shared_ptr<GenerateCall>& call);
  std::optional<Refusal> Admit(Export& request);
  std::optional<Refusal> Admit(Fork& request);
  std::optional<Refusal> Admit(Save& request);
  std::optional<Refusal> Admit(Import& request);
  void Admit(const AbortImport& request);
  std::optional<Refusal> Admit(Close& request);
  std::optional<Refusal> Admit(const Keep& request);

  // Call when no session is dirty. If the prefix cache is out of the way of the oldest session that
  // awaits it, finds that session room or refuses it. Returns whether anything has changed.
  bool Advance();

  // Prefetches what these appends' admission will read, since cache misses would take most of its
  // time.
  void PrefetchFor(std::span<const Append> appends) const;

 private:
  using SessionOrRefusal = std::variant<Session*, Refusal>;

  static std::optional<Refusal> RefusalIn(SessionOrRefusal& result) {
    auto* refusal = std::get_if<Refusal>(&result);
    return refusal != nullptr ? std::optional(std::move(*refusal)) : std::nullopt;
  }

  SessionOrRefusal Find(const SessionKey& key) const;
  // Expires stale sessions if that makes room, but never the `parent`.
  SessionOrRefusal Create(const SessionKey& key, const std::string& request_id,
                          const Session* parent = nullptr);
  Refusal NoRoomToOpen(int model) const;

  // The session that an append or a prompt is for. Null if the append would open a new one.
  SessionOrRefusal FindTarget(const Append& append) const;
  // Queues an append or a prompt. The caller has already handled retries of queued work and of
  // cached replies.
  SessionOrRefusal Enqueue(Session* session, Append& append, const Waiter* waiter);
  std::optional<Refusal> CheckIsNew(const Session& session, const Append& append) const;

  // Starts a new generation, as opposed to a retry. `session` is null if it would open one.
  std::optional<Refusal> StartGeneration(Session* session,
                                         const std::shared_ptr<GenerateCall>& call);
  // Handles a retry of the session's latest generation.
  std::optional<Refusal> Resume(Session& session, const std::shared_ptr<GenerateCall>& call);

  // Takes a further part of the import that created the session.
  std::optional<Refusal> Continue(Session& session, IncomingState& incoming, Import& part);

  // `session` is null if the work would create it.
  std::optional<Refusal> CheckRoom(const Session* session) const;
  std::optional<Refusal> CheckRoom(const Session* session, const Append& append) const;

  Context& context_;
  Directory& directory_;
  SessionTable& sessions_;
  const ReplyCache& replies_;
  StateStore& store_;
  Queues& queues_;
};

}  // namespace rondo
