#include "server/core/directory/session_table.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

namespace rondo {
namespace {

// The gap is random because a run that crashed may have used epochs which no file records.
uint64_t FarBeyond(Epoch epoch, uint64_t random) {
  constexpr uint64_t kLeastGap = uint64_t{1} << 36;
  return Number(epoch) + kLeastGap + random % kLeastGap;
}

// A session's epochs only grow, so a run starts beyond all that it finds.
uint64_t FirstEpoch(Epoch random, const std::optional<FolderContents>& folder) {
  if (!folder || folder->sessions.empty()) return static_cast<uint64_t>(random);
  Epoch latest{};
  for (const auto& found : folder->sessions) latest = std::max(latest, found.file.record.epoch);
  return FarBeyond(latest, Number(random));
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
  if (const auto why = FindEnding(key, &request_id)) return Explain(key, *why);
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
  int64_t sessions = 0;
  int64_t state_bytes = 0;
  if (context_.in_fleet) {
    sessions = entries_.at(key).other_sessions;
    state_bytes = entries_.at(key).other_state_bytes;
  } else if (const auto usage = usage_.find(key.owner); usage != usage_.end()) {
    sessions = usage->second.sessions;
    state_bytes = usage->second.state_bytes;
  }
  if (sessions >= quota->second.max_sessions) {
    return Refuse(Reason::kQuotaExceeded, "identity ", Quote(key.owner), " has its max_sessions (",
                  quota->second.max_sessions, ") sessions");
  }
  const int64_t bytes = context_.models[key.model].state_bytes;
  if (state_bytes + bytes > quota->second.max_state_bytes) {
    return Refuse(Reason::kQuotaExceeded, "another session of ", bytes,
                  " bytes would take identity ", Quote(key.owner), " past its max_state_bytes (",
                  quota->second.max_state_bytes, ")");
  }
  return std::nullopt;
}

Epoch SessionTable::NewEpoch(Epoch after) {
  return Epoch{std::max(next_epoch_++, Number(after) + 1)};
}

void SessionTable::Enter(const SessionKey& key, DirectoryEntry entry) {
  entries_[key] = std::move(entry);
}

DirectoryEntry SessionTable::Exit(const SessionKey& key) {
  return std::move(entries_.extract(key).mapped());
}

Session& SessionTable::Create(const SessionKey& key, const std::string& request_id) {
  const Epoch epoch = NewEpoch(context_.in_fleet ? entries_.at(key).history.last_epoch : Epoch{});
  return Add(key, {.opening_request = request_id, .first_epoch = epoch, .epoch = epoch});
}

Session& SessionTable::Load(FolderContents::Found found) {
  Session& session = Add(found.file.key, std::move(found.file.record));
  session.position = found.file.position;
  session.draft = {.rewindable = found.file.draft_tokens};
  session.has_state = true;
  session.rolled_back = !found.current;
  if (session.rolled_back) {
    // A replica has not started beyond the sessions that come to it later.
    const Epoch after{context_.in_fleet ? FarBeyond(session.record.epoch, next_epoch_) : 0};
    session.record.epoch = session.record.resumed_epoch = NewEpoch(after);
    session.record.resumed_position = session.position;
  } else if (context_.in_fleet) {
    // A move must not hide a crash from a client that names no epoch.
    session.rolled_back = session.record.epoch == session.record.resumed_epoch &&
                          session.position == session.record.resumed_position;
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
         FindEnding(key, &request_id);
}

bool SessionTable::IsLost(const SessionKey& key) const {
  if (const auto found = entries_.find(key); found != entries_.end()) return found->second.lost;
  return !lost_.empty() && lost_.contains(file_name_(key));
}

void SessionTable::SetLost(const SessionKey& key, bool lost) {
  if (context_.in_fleet) {
    entries_.at(key).lost = lost;
  } else if (lost) {
    lost_.insert(file_name_(key));
  } else {
    lost_.erase(file_name_(key));
  }
}

void SessionTable::AddEnding(const SessionKey& key, const std::string& opening_request,
                             Reason why) {
  if (!context_.in_fleet) return tombstones_.Add(key, opening_request, why);
  std::vector<History::Ending>& endings = entries_.at(key).history.endings;
  if (endings.size() >= History::kMaxEndings) endings.erase(endings.begin());
  endings.push_back({opening_request, why});
}

std::optional<Reason> SessionTable::FindEnding(const SessionKey& key,
                                               const std::string* opening_request) const {
  const auto found = entries_.find(key);
  if (found == entries_.end()) {
    return opening_request != nullptr ? tombstones_.FindOpenedBy(key, *opening_request)
                                      : tombstones_.FindLatest(key);
  }
  for (const History::Ending& ending : std::views::reverse(found->second.history.endings)) {
    if (opening_request == nullptr || ending.opening_request == *opening_request) return ending.why;
  }
  return std::nullopt;
}

Refusal SessionTable::WhyGone(const SessionKey& key) const {
  if (IsLost(key)) return Explain(key, Reason::kSessionLost);
  return Explain(key, FindEnding(key, nullptr).value_or(Reason::kUnknownSession));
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
      return Refuse(why, session, " is lost: ",
                    context_.in_fleet ? "its replica died before it was saved, or " : "",
                    "its file ", file_name_(key),
                    " is damaged or missing; close the session to use its id again");
    default:
      return Refuse(why, session, " is unknown to this server");
  }
}

SessionList SessionTable::List(const Listing& listing) const {
  // Ids are not empty, so every session is past this one.
  Order after(listing.owner, listing.model.value_or(0), "");
  if (listing.after) {
    after = std::max(after, Order(listing.owner, listing.after->model, listing.after->id));
  }
  SessionList page;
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
    SetLost(key, true);
    why = Reason::kSessionClosed;  // Which it will have been, by the time that anyone hears this.
  }
  if (why) AddEnding(key, session.record.opening_request, *why);
  // A rewind that is running will still commit.
  if (context_.in_fleet) entries_.at(key).history.last_epoch = session.LookAhead().epoch;
}

bool SessionTable::CloseIfLost(const SessionKey& key) {
  if (!IsLost(key)) return false;
  SetLost(key, false);
  if (FindEnding(key, nullptr) != Reason::kSessionClosed)
    AddEnding(key, "", Reason::kSessionClosed);
  return true;
}

void SessionTable::Count(Census& census) const {
  census.sessions = live_by_model_;
  census.lost_sessions = std::ssize(lost_);
  census.expired_sessions = expired_;
}

}  // namespace rondo
