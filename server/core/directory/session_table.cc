#include "server/core/directory/session_table.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace rondo {
namespace {

constexpr uint64_t kLeastEpochGap = uint64_t{1} << 36;

// The gap is random because a run that crashed may have used epochs which no file records.
uint64_t AfterRandomGap(Epoch epoch, uint64_t random) {
  return Number(epoch) + kLeastEpochGap + random % kLeastEpochGap;
}

// A key's epochs only grow, so a run starts beyond all that it finds.
uint64_t FirstEpoch(Epoch random, const std::optional<FolderContents>& folder) {
  Epoch latest{};
  if (folder) {
    for (const auto& found : folder->sessions) latest = std::max(latest, found.file.record.epoch);
    for (const Tombstone& ended : folder->tombstones) latest = std::max(latest, ended.last_epoch);
  }
  return latest == Epoch{} ? Number(random) : AfterRandomGap(latest, Number(random));
}

}  // namespace

SessionTable::SessionTable(Context& context, Directory& directory, Quotas quotas, Epoch first_epoch,
                           const std::optional<FolderContents>& folder)
    : context_(context),
      directory_(directory),
      quotas_(std::move(quotas)),
      next_epoch_(FirstEpoch(first_epoch, folder)),
      live_by_model_(context.models.size()),
      has_folder_(folder.has_value()) {}

std::optional<Refusal> SessionTable::CheckNew(const SessionKey& key,
                                              const std::string& request_id) const {
  if (directory_.FindLatest(key) == Reason::kSessionLost) return WhyGone(key);
  if (const auto why = directory_.FindOpenedBy(key, request_id)) return Explain(key, *why);
  return std::nullopt;
}

std::optional<Refusal> SessionTable::CheckLimits(const SessionKey& key) const {
  const Usage session{.sessions = 1, .state_bytes = context_.models[key.model].state_bytes};
  if (auto refusal = CheckQuota(key, session)) return refusal;
  if (auto refusal = CheckFolder(FileBytes(key, 0))) return refusal;
  if (std::ssize(live_) + calls_ >= context_.limits.max_sessions) {
    return Refuse(Reason::kPoolFull, "the server has max_sessions (", context_.limits.max_sessions,
                  ") sessions");
  }
  return std::nullopt;
}

std::optional<Refusal> SessionTable::ChargePages(Session& session, int64_t pages) {
  if (pages == session.charged_pages) return std::nullopt;
  const ModelPlan& model = context_.ModelOf(session);
  const int64_t bytes = (pages - session.charged_pages) * model.page_bytes;
  const int64_t file_bytes =
      FileBytes(session.key, pages) - FileBytes(session.key, session.charged_pages);
  if (bytes > 0 && pages > context_.PagesOf(session)) {
    if (auto refusal = CheckQuota(session.key, {.state_bytes = bytes})) return refusal;
    if (auto refusal = CheckFolder(file_bytes)) return refusal;
  }
  owners_.at(session.key.owner).usage.state_bytes += bytes;
  folder_bytes_ += file_bytes;
  session.charged_pages = pages;
  QueueResize(session);
  return std::nullopt;
}

bool SessionTable::ChargePagesAtOnce(Session& session, int64_t pages) {
  return pages == session.charged_pages || (!FleetQuotaOf(session) && !ChargePages(session, pages));
}

// Sessions of one owner grow on several replicas at once, so only the fleet can allow a new page.
std::optional<int64_t> SessionTable::FleetQuotaOf(const Session& session) const {
  if (!context_.in_fleet || session.is_sessionless()) return std::nullopt;
  const auto quota = quotas_.find(session.key.owner);
  if (quota == quotas_.end() || quota->second.max_state_bytes == Quota().max_state_bytes) {
    return std::nullopt;
  }
  return quota->second.max_state_bytes;
}

void SessionTable::QueueResize(Session& session) {
  const std::optional<int64_t> max_state_bytes = FleetQuotaOf(session);
  if (!max_state_bytes) return;
  session.awaited_grant = session.charged_pages > context_.PagesOf(session) ? ++last_grant_ : 0;
  resizes_.push_back({.kind = FleetJob::Kind::kResize,
                      .key = session.key,
                      .state_bytes = BytesOf(session),
                      .grant = session.awaited_grant,
                      .max_state_bytes = *max_state_bytes});
}

std::optional<Refusal> SessionTable::CheckQuota(const SessionKey& key, Usage extra) const {
  const auto quota = quotas_.find(key.owner);
  if (quota == quotas_.end()) return std::nullopt;
  const auto owner = owners_.find(key.owner);
  const Usage here = owner != owners_.end() ? owner->second.usage : Usage{};
  // The fleet's count includes this server's sessions. It is that of the claim, so only a new
  // session finds it up to date.
  const Usage fleet = extra.sessions > 0 ? directory_.FleetUsage(key) : Usage{};

  const auto [max_sessions, max_bytes] = quota->second;
  if (extra.sessions > 0 && std::max(here.sessions, fleet.sessions) >= max_sessions) {
    return Refuse(Reason::kQuotaExceeded, "identity ", Quote(key.owner), " has its max_sessions (",
                  max_sessions, ") sessions");
  }
  const int64_t bytes = std::max(here.state_bytes, fleet.state_bytes);
  if (extra.state_bytes > 0 && bytes + extra.state_bytes > max_bytes) return OverQuota(key);
  return std::nullopt;
}

Refusal SessionTable::OverQuota(const SessionKey& key) const {
  return Refuse(Reason::kQuotaExceeded, "more state would take identity ", Quote(key.owner),
                " past its max_state_bytes (", quotas_.at(key.owner).max_state_bytes, ")");
}

// A session counts from its start, wherever it is, so that none is accepted and then cannot be
// saved.
std::optional<Refusal> SessionTable::CheckFolder(int64_t extra_bytes) const {
  const int64_t budget = context_.limits.folder_bytes;
  if (extra_bytes == 0 || extra_bytes <= budget - folder_bytes_) return std::nullopt;
  return Refuse(Reason::kPoolFull, "saving another ", extra_bytes,
                " bytes would take the state folder past disk_tier_bytes (", budget, ")");
}

Epoch SessionTable::NewEpoch(Epoch after) {
  return Epoch{std::max(next_epoch_++, Number(after) + 1)};
}

Session& SessionTable::Create(const SessionKey& key, const std::string& request_id) {
  const Epoch epoch = key.id.empty() ? Epoch{} : NewEpoch(directory_.LastEpoch(key));
  return Add(key, {.opening_request = request_id, .first_epoch = epoch, .epoch = epoch});
}

Session& SessionTable::Load(FolderContents::Found found) {
  directory_.Revive(found.file.key, found.file.record.opening_request);
  Session& session = Add(found.file.key, std::move(found.file.record));
  session.position = found.file.position;
  session.rewindable_tokens = found.file.draft_tokens;
  session.has_state = true;
  session.blank = false;
  ChargePages(session, context_.PagesOf(session));

  SessionRecord& record = session.record;
  if (!found.current) {
    // A lone server's epochs start beyond those of all its files, but a replica claims sessions as
    // it runs.
    const bool is_beyond = next_epoch_ >= Number(record.epoch) + kLeastEpochGap;
    record.epoch = record.resumed_epoch =
        NewEpoch(Epoch{is_beyond ? 0 : AfterRandomGap(record.epoch, next_epoch_)});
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
  if (!session.is_sessionless()) {
    live_.emplace(key, &session);
    in_order_.emplace(Order(session.key.owner, key.model, session.key.id), &session);
  }
  Charge(session, 1);
  MarkBusy(session);
  return session;
}

int64_t SessionTable::BytesOf(const Session& session) const {
  const ModelPlan& model = context_.ModelOf(session);
  return model.state_bytes + session.charged_pages * model.page_bytes;
}

// With a disk block for its header, and one for each page's checksum. A generation without a
// session has no file.
int64_t SessionTable::FileBytes(const SessionKey& key, int64_t pages) const {
  constexpr int64_t kBlockBytes = 4096;
  if (!has_folder_ || key.id.empty()) return 0;
  return context_.models[key.model].OffloadedBytes(pages) + (1 + pages) * kBlockBytes;
}

void SessionTable::Charge(const Session& session, int64_t sign) {
  const SessionKey& key = session.key;
  (session.is_sessionless() ? calls_ : live_by_model_[key.model]) += sign;
  folder_bytes_ += sign * FileBytes(key, session.charged_pages);
  Owner& owner = owners_[key.owner];
  owner.sessions_by_model.resize(context_.models.size());
  if (!session.is_sessionless()) owner.sessions_by_model[key.model] += sign;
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

ListResult SessionTable::List(const Listing& listing) const {
  // Ids are not empty, so every session is past this one.
  Order after(listing.owner, listing.model.value_or(0), "");
  if (listing.after) {
    after = std::max(after, Order(listing.owner, listing.after->model, listing.after->id));
  }
  ListResult page;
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
  busy_.PushBack(session.expiry);
  session.owners_expiry.Unlink();
}

void SessionTable::MarkIdle(Session& session) {
  if (session.is_sessionless() || session.record.kept ||
      (session.record.saved_by_client && !context_.limits.idle_timeout)) {
    session.expiry.Unlink();
    return session.owners_expiry.Unlink();
  }
  if (session.expiry.in(idle_)) return;
  session.idle_since = context_.now;
  idle_.PushBack(session.expiry);
  const std::string& owner = session.key.owner;
  if (quotas_.contains(owner)) owners_.at(owner).idle.PushBack(session.owners_expiry);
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
  Charge(session, -1);
  MarkBusy(session);
  if (session.is_sessionless()) return;
  live_.erase(key);
  in_order_.erase(Order(key.owner, key.model, key.id));

  if (why == Reason::kSessionExpired) ++expired_;
  if (why == Reason::kSessionExpired || why == Reason::kSessionLost) {
    using enum StateEvent::Kind;
    context_.on_state_event(
        {.kind = why == Reason::kSessionLost ? kLose : kExpire, .session = key});
  }
  // A rewind that is running will still commit.
  const Epoch last_epoch = session.LookAhead().epoch;
  if (!why) return directory_.NoteEpoch(key, last_epoch);
  directory_.Add({key, session.record.opening_request, *why, last_epoch});
}

void SessionTable::Count(SchedulerStats& stats) const {
  stats.sessions = live_by_model_;
  stats.lost_sessions = directory_.lost_sessions();
  stats.expired_sessions = expired_;
  stats.folder_bytes = folder_bytes_;
}

}  // namespace rondo
