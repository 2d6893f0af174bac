#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "server/core/census.h"
#include "server/core/limits.h"
#include "server/core/refusal.h"
#include "server/core/sessions/line.h"
#include "server/core/sessions/session.h"

namespace rondo {

// What all the parts of a scheduler share. It outlives them.
struct Context {
  const ModelPlan& ModelOf(const Session& session) const { return models[session.key.model]; }
  // Those of its committed tokens.
  int64_t PagesOf(const Session& session) const {
    return session.has_state ? ModelOf(session).PagesAt(session.position) : 0;
  }
  int64_t SealedPagesOf(const Session& session) const {
    return ModelOf(session).SealedPagesAt(session.position, session.rewindable_tokens);
  }

  // Whoever changes a session calls this. Before the event is over, Queues::Settle then works out
  // what comes next for it. Nothing else destroys a session, so until then pointers stay valid.
  void Touch(Session& session) { unsettled.Join(session.unsettled); }

  const std::vector<ModelPlan> models;
  const Limits limits;
  const OnStateEvent on_state_event;
  const bool in_fleet;

  absl::Time now;                  // Of the event in hand.
  bool stopping = false;           // No new work is accepted.
  bool frozen = false;             // Nor does any session change.
  std::optional<Refusal> failure;  // The device's, for good.
  Line unsettled;
  // In a fleet, keys whose sessions have just gone, with no job left that touches their files.
  std::vector<SessionKey> vacated;
};

}  // namespace rondo
