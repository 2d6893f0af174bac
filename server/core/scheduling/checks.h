// Whether a request finds a session as it expects to.
#pragma once

#include <cstdint>
#include <optional>

#include "server/core/limits.h"
#include "server/core/refusal.h"
#include "server/core/request.h"
#include "server/core/sessions/session.h"

namespace rondo {

Refusal AlreadyExists(const SessionKey& key);
Refusal RolledBack(const Session& session);

// Refuses an epoch that a crash has ended. Even what committed in it may since have been lost.
std::optional<Refusal> CheckNotRolledBack(const Session& session, Epoch epoch);

// That the session is in this epoch.
std::optional<Refusal> CheckEpoch(const Session& session, Epoch epoch);

// That it has ever been, unless the epoch is 0. So a client in doubt about a rewind can still
// close.
std::optional<Refusal> CheckEverIn(const Session& session, Epoch epoch);

// That work at this place continues from where the session's queue will leave it.
std::optional<Refusal> CheckIsNext(const Session& session, Epoch epoch, Position position);

std::optional<Refusal> CheckRewind(const Append& append, int64_t rewindable_tokens);

// That a session of this model may have `tokens` tokens from `start` on.
std::optional<Refusal> CheckContext(const ModelPlan& model, Position start, int64_t tokens);
std::optional<Refusal> CheckNoOverflow(Position start, int64_t tokens);

}  // namespace rondo
