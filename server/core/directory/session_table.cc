#include "server/core/directory/session_table.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace rondo {
namespace {

constexpr uint64_t kLeastEpochGap = uint64_t{1} << 36;

// The gap is random because a run that crashed may have used epochs which no file records.
uint64_t FarBeyond(Epoch epoch, uint64_t random) {
  return Number(epoch) + kLeastEpochGap + random % kLeastEpochGap;
}

// A key's epochs only grow, so a run starts beyond all that it finds.
uint64_t FirstEpoch(Epoch random, const std::optional<FolderContents>& folder) {
  Epoch latest{};
  if (folder) {
    for (const auto& found : folder->sessions) latest = std::max(latest, found.file.record.epoch);
    for (const Tombstone& ended : folder->tombstones) latest = std::max(latest, ended.last_epoch);
  }
  return latest == Epoch{} ? Number(random) : FarBeyond(latest, Number(random));
}

}  // namespace

SessionTable::SessionTable(Context& context, Directory& directory, Quotas quotas, Epoch first_epoch,
                           const std::optional<FolderContents>& folder)
    : context_(context),
      directory_(directory),
      quotas_(std::move(quotas)),
      next_epoch_(FirstEpoch(first_epoch, folder)),
      live_by_model_(context.models.size()) {}

std::optional<Refusal> SessionTable::CheckNew(const SessionKey& key,
                                              const std::string& request_id) const {
  if (directory_.FindLatest(key) == Reason::kSessionLost) return WhyGone(key);
  if (const auto why = directory_.FindOpenedBy(key, request_id)) return Explain(key, *why);
  return std::nullopt;
}

std::optional<Refusal> SessionTable::CheckLimits(const SessionKey& key) const {
  const Usage session{.sessions = 1, .state_bytes = context_.models[key.model].state_bytes};
  if (auto refusal = CheckQuota(key, /*own=*/{}, session)) return refusal;
  if (std::ssize(live_) >= context_.limits.max_sessions) {
    return Refuse(Reason::kPoolFull, "the server has max_sessions (", context_.limits.max_sessions,
                  ") sessions");
  }
  return std::nullopt;
}

std::optional<Refusal> SessionTable::ChargePages(Session& session, int64_t pages) {
  const int64_t bytes = (pages - session.charged_pages) * context_.ModelOf(session).page_bytes;
  if (bytes == 0) return std::nullopt;
  if (pages > context_.PagesOf(session)) {
    const Usage own{.sessions = 1, .state_bytes = BytesOf(session)};
    if (auto refusal = CheckQuota(session.key, own, {.state_bytes = bytes})) return refusal;
  }
  owners_.at(session.key.owner).usage.state_bytes += bytes;
  session.charged_pages = pages;
  return std::nullopt;
}

std::optional<Refusal> SessionTable::CheckQuota(const SessionKey& key, Usage own,
                                                Usage extra) const {
  const auto quota = quotas_.find(key.owner);
  if (quota == quotas_.end()) return std::nullopt;
  const auto owner = owners_.find(key.owner);
  const Usage here = owner != owners_.end() ? owner->second.usage : Usage{};
  // The fleet's count includes this server's sessions, but only as they were at the claim.
  const Usage fleet = directory_.FleetUsage(key);

  const auto [max_sessions, max_bytes] = quota->second;
  if (extra.sessions > 0 && std::max(here.sessions, fleet.sessions) >= max_sessions) {
    return Refuse(Reason::kQuotaExceeded, "identity ", Quote(key.owner), " has its max_sessions (",
                  max_sessions, ") sessions");
  }
  const int64_t bytes = std::max(here.state_bytes, fleet.state_bytes + own.state_bytes);
  if (extra.state_bytes > 0 && bytes + extra.state_bytes > max_bytes) {
    return Refuse(Reason::kQuotaExceeded, "another ", extra.state_bytes,
                  " bytes of state would take identity ", Quote(key.owner),
                  " past its max_state_bytes (", max_bytes, ")");
  }
  return std::nullopt;
}

Epoch SessionTable::NewEpoch(Epoch after) {
  return Epoch{std::max(next_epoch_++, Number(after) + 1)};
}

Session& SessionTable::Create(const SessionKey& key, const std::string& request_id) {
  const Epoch epoch = NewEpoch(directory_.LastEpoch(key));
  return Add(key, {.opening_request = request_id, .first_epoch = epoch, .epoch = epoch});
}

Session& SessionTable::Load(FolderContents::Found found) {
  directory_.Revive(found.file.key, found.file.record.opening_request);
  Session& session = Add(found.file.key, std::move(found.file.record));
  session.position = found.file.position;
  session.rewindable_tokens = found.file.draft_tokens;
  session.has_state = true;
  ChargePages(session, context_.PagesOf(session));

  SessionRecord& record = session.record;
  if (!found.current) {
    // A replica has not started beyond the sessions that come to it later.
    const bool is_beyond = next_epoch_ >= Number(record.epoch) + kLeastEpochGap;
    record.epoch = record.resumed_epoch =
        NewEpoch(Epoch{is_beyond ? 0 : FarBeyond(record.epoch, next_epoch_)});
    record.resumed_position = session.position;
  }
  // Neither a clean restart nor a move may hide a crash from a client that names no epoch.
  session.rolled_back =
      record.epoch == record.resumed_epoch && session.position == record.resumed_position;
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
  Charge(session, 1);
  MarkBusy(session);
  return session;
}

int64_t SessionTable::BytesOf(const Session& session) const {
  const ModelPlan& model = context_.ModelOf(session);
  return model.state_bytes + session.charged_pages * model.page_bytes;
}

void SessionTable::Charge(const Session& session, int64_t sign) {
  const SessionKey& key = session.key;
  live_by_model_[key.model] += sign;
  Owner& owner = owners_[key.owner];
  owner.sessions_by_model.resize(context_.models.size());
  owner.sessions_by_model[key.model] += sign;
  owner.usage.state_bytes += sign * BytesOf(session);
  owner.usage.sessions += sign;
  if (owner.usage.sessions == 0) owners_.erase(key.owner);
}

Session* SessionTable::Find(const SessionKey& key) const {
  const auto found = live_.find(key);
  return found == live_.end() ? nullptr : found->second;
}

bool SessionTable::WasOpenedBy(const SessionKey& key, const std::string& request_id) const {
  const Session* session = Find(key);
  return (session != nullptr && session->record.opening_request == request_id) ||
         directory_.FindOpenedBy(key, request_id);
}

Refusal SessionTable::WhyGone(const SessionKey& key) const {
  return Explain(key, directory_.FindLatest(key).value_or(Reason::kUnknownSession));
}

Refusal SessionTable::Explain(const SessionKey& key, Reason why) const {
  const std::string session = absl::StrCat("session ", Quote(key.id));
  switch (why) {
    case Reason::kSessionClosed:
      return Refuse(why, session, " was closed");
    case Reason::kSessionExpired:
      if (const auto timeout = context_.limits.idle_timeout) {
        return Refuse(why, session, " expired: it was idle for idle_timeout_seconds (",
                      absl::ToDoubleSeconds(*timeout), ")");
      }
      return Refuse(why, session,
                    " expired: it had been idle for over an hour, neither kept nor "
                    "saved, when a new session needed its room");
    case Reason::kSessionLost:
      return Refuse(why, session, " is lost: its server died before it was saved, or its file ",
                    directory_.FileOf(key),
                    " is damaged, missing or, as the log says, unusable; close the session to use "
                    "its id again");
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
  const auto found = owners_.find(owner);
  if (found == owners_.end()) return std::vector<int64_t>(context_.models.size());
  return found->second.sessions_by_model;
}

void SessionTable::MarkBusy(Session& session) {
  busy_.Join(session.expiry);
  session.owners_expiry.Leave();
}

void SessionTable::MarkIdle(Session& session) {
  if (session.record.kept || (session.record.saved_by_client && !context_.limits.idle_timeout)) {
    session.expiry.Leave();
    return session.owners_expiry.Leave();
  }
  if (session.expiry.in(idle_)) return;
  session.idle_since = context_.now;
  idle_.Join(session.expiry);
  const std::string& owner = session.key.owner;
  if (quotas_.contains(owner)) owners_.at(owner).idle.Join(session.owners_expiry);
}

absl::Time SessionTable::NextExpiry() const {
  if (idle_.empty() || !context_.limits.idle_timeout) return absl::InfiniteFuture();
  return idle_.front()->idle_since + *context_.limits.idle_timeout;
}

Session* SessionTable::FindStale(const std::string* owner, const Session* except) const {
  if (context_.limits.idle_timeout || (owner != nullptr && !owners_.contains(*owner)))
    return nullptr;
  Session* session =
      (owner != nullptr ? owners_.at(*owner).idle : idle_).Find([&](const Session& each) {
        return &each != except;
      });
  return session != nullptr && context_.now - session->idle_since >= kStaleAfter ? session
                                                                                 : nullptr;
}

void SessionTable::End(Session& session, std::optional<Reason> why) {
  const SessionKey& key = session.key;
  session.live = false;
  live_.erase(key);
  in_order_.erase(Order(key.owner, key.model, key.id));
  Charge(session, -1);
  MarkBusy(session);

  if (why == Reason::kSessionExpired) ++expired_;
  if (why == Reason::kSessionExpired || why == Reason::kSessionLost) {
    using enum StateEvent::Kind;
    context_.on_state_event(
        {.kind = why == Reason::kSessionLost ? kLose : kExpire, .session = key});
  }
  const Epoch last_epoch =
      session.LookAhead().epoch;  // A rewind that is running will still commit.
  if (!why) return directory_.NoteEpoch(key, last_epoch);
  directory_.Add({key, session.record.opening_request, *why, last_epoch});
}

void SessionTable::Count(Census& census) const {
  census.sessions = live_by_model_;
  census.lost_sessions = directory_.lost_sessions();
  census.expired_sessions = expired_;
}

}  // namespace rondo
