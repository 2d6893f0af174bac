#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "server/core/context.h"
#include "server/core/directory/session_table.h"
#include "server/core/generate.h"
#include "server/core/request.h"
#include "server/core/sessions/queues.h"
#include "server/core/sessions/reply_cache.h"
#include "server/core/state/archive.h"
#include "server/core/state/mover.h"
#include "server/core/state/placement.h"

namespace rondo {

// The scheduler's way in: whether a request is new, a retry or a mistake, and whether it fits.
//
// Each Admit either takes charge of whoever waits for the request, or returns a refusal for them.
class Admission {
 public:
  Admission(Context& context, SessionTable& sessions, const ReplyCache& replies,
            Placement& placement, Archive& archive, Mover& mover, Queues& queues);

  std::optional<Refusal> Admit(Append& append, const Waiter& waiter);
  std::optional<Refusal> Admit(const std::shared_ptr<GenerateCall>& call);
  std::optional<Refusal> Admit(Export& request);
  std::optional<Refusal> Admit(Fork& request);
  std::optional<Refusal> Admit(Save& request);
  std::optional<Refusal> Admit(Import& request);
  std::optional<Refusal> Admit(Close& request);
  std::optional<Refusal> Admit(const Keep& request);

  // Changes nothing, but speeds up their admission, most of which would go on cache misses.
  void PrefetchFor(std::span<const Append> appends) const;

 private:
  using SessionOrRefusal = std::variant<Session*, Refusal>;

  SessionOrRefusal Find(const SessionKey& key) const;
  SessionOrRefusal Create(const SessionKey& key, const std::string& request_id);

  // The session that an append or a prompt is for. Null if it is one that would open a session.
  SessionOrRefusal FindTarget(const Append& append) const;
  // Queues an append or a prompt that is no retry of work which is queued or whose reply is saved.
  SessionOrRefusal Enqueue(Session* session, Append& append, const Waiter* waiter);
  std::optional<Refusal> CheckIsNew(const Session& session, const Append& append) const;

  // For a generation that the session remembers.
  std::optional<Refusal> Resume(Session& session, const std::shared_ptr<GenerateCall>& call);

  // `session` is null if the work would create it.
  std::optional<Refusal> CheckRoom(const Session* session) const;
  std::optional<Refusal> CheckRoom(const Session* session, const Append& append) const;

  Context& context_;
  SessionTable& sessions_;
  const ReplyCache& replies_;
  Placement& placement_;
  Archive& archive_;
  Mover& mover_;
  Queues& queues_;
};

}  // namespace rondo
