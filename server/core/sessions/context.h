#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "server/backend/model_plan.h"
#include "server/base/limits.h"
#include "server/base/refusal.h"
#include "server/core/sessions/session.h"
#include "server/core/sessions/session_list.h"
#include "server/core/stats.h"

namespace rondo {

// What all the parts of a scheduler share. It outlives them.
struct Context {
  const ModelPlan& ModelOf(const Session& session) const { return models[session.key.model]; }
  // How many KV pages the session's committed tokens occupy. 0 before its first commit.
  int64_t PagesOf(const Session& session) const {
    return session.has_state ? PageCountsOf(session).held : 0;
  }
  // The page counts that the session's position implies, even while an import or a fork has yet to
  // deliver its state.
  PageCounts PageCountsOf(const Session& session) const {
    return ModelOf(session).PagesAt(session.position, session.rewindable_tokens);
  }

  // Whoever changes a session calls this. Before the event is over, Queues::Settle works out what
  // each dirty session needs next. Only that destroys sessions, so pointers stay valid until then.
  void MarkDirty(Session& session) { dirty.PushBack(session.dirty); }

  const std::vector<ModelPlan> models;
  const Limits limits;
  const OnStateEvent on_state_event;
  const bool in_fleet;

  absl::Time now;                  // Of the current event.
  bool stopping = false;           // No new work is accepted.
  bool frozen = false;             // No session may change, since the final saves have begun.
  std::optional<Refusal> failure;  // Set once the device has failed.
  SessionList dirty;
  // New sessions whose only room is in prefix cache entries that jobs are using, the oldest first.
  // While any waits, the cache gives no hits and makes no entries, so the wait ends with those
  // jobs.
  SessionList awaiting_cache;
  // In a fleet, keys whose sessions have just gone, with no job left that touches their files.
  std::vector<SessionKey> unused_keys;
};

}  // namespace rondo
