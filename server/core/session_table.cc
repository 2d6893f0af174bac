#include "server/core/session_table.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace rondo {
namespace {

// A session's epochs only grow, so a run starts beyond all that it finds. The gap is random because
// a run that crashed may have used epochs which no file records.
uint64_t FirstEpoch(Epoch random, const std::optional<FolderContents>& folder) {
  if (!folder || folder->sessions.empty()) return static_cast<uint64_t>(random);
  Epoch latest{};
  for (const auto& found : folder->sessions) latest = std::max(latest, found.file.record.epoch);
  constexpr uint64_t kLeastGap = uint64_t{1} << 36;
  return static_cast<uint64_t>(latest) + kLeastGap + static_cast<uint64_t>(random) % kLeastGap;
}

}  // namespace

SessionTable::SessionTable(Context& context, Quotas quotas, Epoch first_epoch,
                           const std::optional<FolderContents>& folder)
    : context_(context),
      quotas_(std::move(quotas)),
      next_epoch_(FirstEpoch(first_epoch, folder)),
      live_by_model_(context.models.size()),
      tombstones_(context.limits.max_tombstones) {
  if (!folder) return;
  lost_.insert(folder->unusable.begin(), folder->unusable.end());
  file_name_ = folder->file_name;
}

std::optional<Refusal> SessionTable::CheckNew(const SessionKey& key,
                                              const std::string& request_id) const {
  if (IsLost(key)) return Explain(key, Reason::kSessionLost);
  if (const auto why = tombstones_.FindOpenedBy(key, request_id)) return Explain(key, *why);
  if (auto refusal = CheckQuota(key)) return refusal;
  if (std::ssize(live_) >= context_.limits.max_sessions) {
    return Refuse(Reason::kPoolFull, "the server has max_sessions (", context_.limits.max_sessions,
                  ") sessions");
  }
  return std::nullopt;
}

std::optional<Refusal> SessionTable::CheckQuota(const SessionKey& key) const {
  const auto quota = quotas_.find(key.owner);
  if (quota == quotas_.end()) return std::nullopt;
  const auto usage = usage_.find(key.owner);
  const bool has_any = usage != usage_.end();
  if ((has_any ? usage->second.sessions : 0) >= quota->second.max_sessions) {
    return Refuse(Reason::kQuotaExceeded, "identity ", Quote(key.owner), " has its max_sessions (",
                  quota->second.max_sessions, ") sessions");
  }
  const int64_t bytes = context_.models[key.model].state_bytes;
  if ((has_any ? usage->second.state_bytes : 0) + bytes > quota->second.max_state_bytes) {
    return Refuse(Reason::kQuotaExceeded, "another session of ", bytes,
                  " bytes would take identity ", Quote(key.owner), " past its max_state_bytes (",
                  quota->second.max_state_bytes, ")");
  }
  return std::nullopt;
}

Session& SessionTable::Create(const SessionKey& key, const std::string& request_id) {
  const Epoch epoch = NewEpoch();
  return Add(key, {.opening_request = request_id, .first_epoch = epoch, .epoch = epoch});
}

Session& SessionTable::Load(FolderContents::Found found) {
  Session& session = Add(found.file.key, std::move(found.file.record));
  session.position = found.file.position;
  session.draft = {.rewindable = found.file.draft_tokens};
  session.has_state = true;
  session.rolled_back = !found.current;
  if (session.rolled_back) {
    session.record.epoch = session.record.resumed_epoch = NewEpoch();
    session.record.resumed_position = session.position;
  }
  return session;
}

Session& SessionTable::Add(const SessionKey& key, SessionRecord record) {
  auto owned = std::make_unique<Session>();
  Session& session = *owned;
  all_.emplace(&session, std::move(owned));
  session.key = key;
  session.record = std::move(record);
  live_.emplace(key, &session);
  in_order_.emplace(Order(session.key.owner, key.model, session.key.id), &session);
  Charge(key, 1);
  MarkBusy(session);
  return session;
}

void SessionTable::Charge(const SessionKey& key, int64_t sessions) {
  live_by_model_[key.model] += sessions;
  Usage& usage = usage_[key.owner];
  usage.by_model.resize(context_.models.size());
  usage.by_model[key.model] += sessions;
  usage.state_bytes += sessions * context_.models[key.model].state_bytes;
  usage.sessions += sessions;
  if (usage.sessions == 0) usage_.erase(key.owner);
}

Session* SessionTable::Find(const SessionKey& key) const {
  const auto found = live_.find(key);
  return found == live_.end() ? nullptr : found->second;
}

bool SessionTable::WasOpenedBy(const SessionKey& key, const std::string& request_id) const {
  const Session* session = Find(key);
  return (session != nullptr && session->record.opening_request == request_id) ||
         tombstones_.FindOpenedBy(key, request_id);
}

bool SessionTable::IsLost(const SessionKey& key) const {
  return !lost_.empty() && lost_.contains(file_name_(key));
}

Refusal SessionTable::WhyGone(const SessionKey& key) const {
  if (IsLost(key)) return Explain(key, Reason::kSessionLost);
  return Explain(key, tombstones_.FindLatest(key).value_or(Reason::kUnknownSession));
}

Refusal SessionTable::Explain(const SessionKey& key, Reason why) const {
  const std::string session = absl::StrCat("session ", Quote(key.id));
  switch (why) {
    case Reason::kSessionClosed:
      return Refuse(why, session, " was closed");
    case Reason::kSessionExpired:
      return Refuse(why, session, " expired: it was idle for idle_timeout_seconds (",
                    absl::ToDoubleSeconds(context_.limits.idle_timeout), ")");
    case Reason::kSessionLost:
      return Refuse(why, session, " is lost: its file ", file_name_(key),
                    " is damaged or missing; close the session to use its id again");
    default:
      return Refuse(why, session, " is unknown to this server");
  }
}

Page SessionTable::List(const Listing& listing) const {
  // Ids are not empty, so every session is past this one.
  Order after(listing.owner, listing.model.value_or(0), "");
  if (listing.after) {
    after = std::max(after, Order(listing.owner, listing.after->model, listing.after->id));
  }
  Page page;
  for (auto next = in_order_.upper_bound(after); next != in_order_.end(); ++next) {
    const Session& session = *next->second;
    if (session.key.owner != listing.owner) break;
    if (listing.model && session.key.model != listing.model) break;
    page.more = page.sessions.size() == listing.limit;
    if (page.more) break;
    page.sessions.emplace_back(session.key, session.MakeAnswer());
  }
  return page;
}

std::vector<int64_t> SessionTable::SessionsOf(const std::string& owner) const {
  const auto usage = usage_.find(owner);
  if (usage == usage_.end()) return std::vector<int64_t>(context_.models.size());
  return usage->second.by_model;
}

void SessionTable::MarkIdle(Session& session) {
  if (session.record.kept) return session.expiry.Leave();
  if (!session.expiry.in(idle_)) session.idle_since = context_.now;
  idle_.Join(session.expiry);
}

absl::Time SessionTable::NextExpiry() const {
  if (idle_.empty()) return absl::InfiniteFuture();
  return idle_.front()->idle_since + context_.limits.idle_timeout;
}

void SessionTable::End(Session& session, std::optional<Reason> why) {
  const SessionKey& key = session.key;
  session.live = false;
  live_.erase(key);
  in_order_.erase(Order(key.owner, key.model, key.id));
  Charge(key, -1);
  MarkBusy(session);

  if (why == Reason::kSessionExpired) ++expired_;
  if (why == Reason::kSessionLost) {
    lost_.insert(file_name_(key));
    why = Reason::kSessionClosed;  // Which it will have been, by the time that anyone hears this.
  }
  if (why) tombstones_.Add(key, session.record.opening_request, *why);
}

bool SessionTable::CloseIfLost(const SessionKey& key) {
  if (!IsLost(key)) return false;
  lost_.erase(file_name_(key));
  if (!tombstones_.FindLatest(key)) tombstones_.Add(key, "", Reason::kSessionClosed);
  return true;
}

void SessionTable::Count(Census& census) const {
  census.sessions = live_by_model_;
  census.lost_sessions = std::ssize(lost_);
  census.expired_sessions = expired_;
}

}  // namespace rondo
