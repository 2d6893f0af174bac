#include "server/core/session_table.h"

#include <iterator>

namespace rondo {

SessionTable::SessionTable(std::span<const ModelPlan> models, const Limits& limits,
                           Epoch first_epoch)
    : models_(models),
      limits_(limits),
      next_epoch_(static_cast<uint64_t>(first_epoch)),
      pool_(limits.state_pool_bytes),
      live_by_model_(models.size()),
      tombstones_(limits.max_tombstones) {}

std::vector<std::vector<Slot>> SessionTable::ReserveSpares() {
  std::vector<std::vector<Slot>> spares;
  for (const ModelPlan& model : models_) {
    for (Slot& slot : spares.emplace_back(model.spare_slots)) {
      slot = Slot{pool_.Allocate(model.slot_bytes).value()};
    }
  }
  spare_bytes_ = pool_.used();
  return spares;
}

std::variant<Session*, Refusal> SessionTable::Create(const SessionKey& key,
                                                     const std::string& request_id) {
  if (const auto why = tombstones_.FindOpenedBy(key, request_id)) return Explain(key, *why);
  if (std::ssize(live_) >= limits_.max_sessions) {
    return Refuse(Reason::kPoolFull, "the server has max_sessions (", limits_.max_sessions,
                  ") sessions");
  }
  const int64_t slot_bytes = models_[key.model].slot_bytes;
  const std::optional<int64_t> offset = pool_.Allocate(slot_bytes);
  if (!offset) {
    return Refuse(Reason::kPoolFull, "the state pool has no room for another session of ",
                  slot_bytes, " bytes: state_pool_bytes is ", limits_.state_pool_bytes);
  }

  Session& session = busy_.emplace_back();
  session.place = std::prev(busy_.end());
  session.key = key;
  session.epoch = session.first_epoch = NewEpoch();
  session.opening_request = request_id;
  session.slot = Slot{*offset};
  live_.emplace(key, &session);
  ++live_by_model_[key.model];
  return &session;
}

Session* SessionTable::Find(const SessionKey& key) const {
  const auto found = live_.find(key);
  return found == live_.end() ? nullptr : found->second;
}

Refusal SessionTable::WhyGone(const SessionKey& key) const {
  return Explain(key, tombstones_.FindLatest(key).value_or(Reason::kUnknownSession));
}

Refusal SessionTable::Explain(const SessionKey& key, Reason why) const {
  const std::string session = absl::StrCat("session ", Quote(key.id));
  switch (why) {
    case Reason::kSessionClosed:
      return Refuse(why, session, " was closed");
    case Reason::kSessionExpired:
      return Refuse(why, session, " expired: it was idle for idle_timeout_seconds (",
                    absl::ToDoubleSeconds(limits_.idle_timeout), ")");
    default:
      return Refuse(why, session, " is unknown to this server");
  }
}

void SessionTable::MarkBusy(Session& session) {
  if (!session.idle_since) return;
  session.idle_since.reset();
  busy_.splice(busy_.end(), idle_, session.place);
}

void SessionTable::MarkIdle(Session& session, absl::Time now) {
  if (session.idle_since) return;
  session.idle_since = now;
  idle_.splice(idle_.end(), busy_, session.place);
}

void SessionTable::End(Session& session, std::optional<Reason> why) {
  session.live = false;
  live_.erase(session.key);
  --live_by_model_[session.key.model];
  if (why) tombstones_.Add(session.key, session.opening_request, *why);
}

void SessionTable::Destroy(Session& session) {
  pool_.Free(static_cast<int64_t>(session.slot), models_[session.key.model].slot_bytes);
  (session.idle_since ? idle_ : busy_).erase(session.place);
}

void SessionTable::Expire(absl::Time now) {
  while (NextExpiry() <= now) {
    End(idle_.front(), Reason::kSessionExpired);
    Destroy(idle_.front());
    ++expired_;
  }
}

absl::Time SessionTable::NextExpiry() const {
  return idle_.empty() ? absl::InfiniteFuture() : *idle_.front().idle_since + limits_.idle_timeout;
}

}  // namespace rondo
