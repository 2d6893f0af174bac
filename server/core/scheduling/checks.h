// Whether a request finds a session as it expects to.
#pragma once

#include <cstdint>
#include <optional>

#include "server/backend/model_plan.h"
#include "server/base/limits.h"
#include "server/base/refusal.h"
#include "server/core/request.h"
#include "server/core/sessions/session.h"

namespace rondo {

Refusal AlreadyExists(const SessionKey& key);
Refusal RolledBack(const Session& session);

// Refuses an epoch that a crash has ended. Even what committed in it may since have been lost.
std::optional<Refusal> CheckNotRolledBack(const Session& session, Epoch epoch);

// Requires that the session is in this epoch.
std::optional<Refusal> CheckEpoch(const Session& session, Epoch epoch);

// Requires that the session is or has been in this epoch, or that it is 0. So a client that does
// not know whether its rewind committed can still close the session.
std::optional<Refusal> CheckEverIn(const Session& session, Epoch epoch);

// Requires that this is where the session will be once its queued work has committed.
std::optional<Refusal> CheckIsNext(const Session& session, Epoch epoch, Position position);

std::optional<Refusal> CheckRewind(const Append& append, int64_t rewindable_tokens);

// Requires that `tokens` tokens from `start` on fit the model's context.
std::optional<Refusal> CheckContext(const ModelPlan& model, Position start, int64_t tokens);
std::optional<Refusal> CheckNoOverflow(Position start, int64_t tokens);

}  // namespace rondo
