#include "server/core/scheduling/ownership.h"

#include <iterator>
#include <string_view>

namespace rondo {
namespace {

// The most bytes of cached replies that move with a session to another replica. The latest are
// kept, since those are the requests that a client may retry.
constexpr int64_t kMaxMovedReplyBytes = 8 * kMiB;

Refusal Unavailable(const SessionKey& key, std::string_view cause) {
  return Refuse(Reason::kSessionUnavailable, "session ", Quote(key.id),
                " is unavailable for now: ", cause);
}

}  // namespace

Ownership::Ownership(Context& context, Directory& directory, SessionTable& sessions,
                     ReplyCache& replies, StateStore& store, Queues& queues)
    : context_(context),
      directory_(directory),
      sessions_(sessions),
      replies_(replies),
      store_(store),
      queues_(queues) {}

bool Ownership::IsOpen(const SessionKey& key) const {
  const auto found = claims_.find(key);
  return found != claims_.end() && found->second.step == Step::kOpen;
}

void Ownership::Park(const SessionKey& key, Visit visit) {
  const auto found = claims_.find(key);
  const bool is_new = found == claims_.end();
  if (auto refusal = CheckRoom(is_new ? nullptr : &found->second)) {
    return std::move(visit)(std::move(refusal));
  }
  if (is_new) Start({.kind = FleetJob::Kind::kClaim, .key = key});
  claims_[key].parked.push_back(std::move(visit));
  ++parked_;
}

std::optional<Refusal> Ownership::CheckRoom(const Claim* claim) const {
  const Limits& limits = context_.limits;
  if (context_.failure) return context_.failure;
  if (context_.stopping) return ShuttingDown();
  if (claim != nullptr && claim->stuck) return claim->stuck;
  if (claim != nullptr && std::ssize(claim->parked) >= limits.max_queued_appends_per_session) {
    return Refuse(Reason::kOverloaded, "max_queued_appends_per_session (",
                  limits.max_queued_appends_per_session, ") requests wait for the session to move");
  }
  if (parked_ < limits.max_queued_appends) return std::nullopt;
  return Refuse(Reason::kOverloaded, "max_queued_appends (", limits.max_queued_appends,
                ") requests wait for sessions to move");
}

std::vector<Ownership::Visit> Ownership::Unpark(Claim& claim) {
  parked_ -= std::ssize(claim.parked);
  return std::exchange(claim.parked, {});
}

// Claims the child's key and then the parent's. `forks_` keeps the child's claimed in between,
// unless it has a session and a peer takes that.
void Ownership::AwaitBoth(const SessionKey& child, const SessionKey& parent, Visit visit) {
  auto at_parent = [this, child, visit = std::move(visit)](std::optional<Refusal> refusal) mutable {
    if (!refusal && context_.in_fleet && !IsOpen(child))
      refusal = Unavailable(child, "it has moved");
    std::move(visit)(std::move(refusal));
    if (--forks_.at(child) == 0) forks_.erase(child);
    LeaveIfUnused(child);
  };
  ++forks_[child];
  Await(child, [this, parent, next = std::move(at_parent)](std::optional<Refusal> refusal) mutable {
    if (refusal) return next(std::move(refusal));
    Await(parent, std::move(next));
  });
}

void Ownership::FinishClaim(const SessionKey& key, absl::StatusOr<Claimed> claimed) {
  --jobs_in_flight_;
  Claim& claim = claims_.at(key);
  if (!claimed.ok()) {
    claim.step = Step::kLeaving;
    claim.last_job = {.kind = FleetJob::Kind::kUndoClaim, .key = key};
    Start(claim.last_job);
    for (Visit& visit : Unpark(claim))
      std::move(visit)(Unavailable(key, claimed.status().message()));
    return;
  }

  directory_.Import(key, claimed->entry);
  if (claimed->session) {
    const int64_t reusable_pages = claimed->session->reusable_pages;
    Session& session = sessions_.Load(*std::move(claimed->session));
    store_.AddSaved(session, reusable_pages);
    for (ReplyCache::Reply& reply : claimed->replies)
      replies_.Add(session.replies, key.owner, std::move(reply));
  }
  Open(key, claim);
}

void Ownership::Open(const SessionKey& key, Claim& claim) {
  claim.step = Step::kOpen;
  for (Visit& visit : Unpark(claim)) Await(key, std::move(visit));
  LeaveIfUnused(key);
}

OnAnswer Ownership::AfterLeaving(const SessionKey& key, OnAnswer on_closed) {
  if (!context_.in_fleet) return on_closed;
  return [this, key, on_closed = std::move(on_closed)](Answer answer) mutable {
    // Only the close that has just removed the file waits, since the key is given up next.
    if (answer.refusal || !store_.files().IsBeingRemoved(key))
      return std::move(on_closed)(std::move(answer));
    claims_.at(key).closes.push_back(std::move(on_closed));
  };
}

void Ownership::Release(const SessionKey& key) {
  if (!IsOpen(key) || context_.failure) return;
  Session* session = sessions_.Find(key);
  if (session == nullptr) return store_.files().RetryRemoval(key);

  claims_.at(key).step = Step::kSaving;
  session->leaving = true;
  // It came back from a crash, and its file may not yet say in which epoch.
  if (session->rolled_back) store_.files().MarkChanged(*session);
  queues_.Push(*session, Save{.session = key, .on_answered = [this, key](const Answer& answer) {
                                finished_saves_.emplace_back(key, !answer.refusal);
                              }});
}

void Ownership::ReleaseAll() {
  sessions_.ForEachLive([this](const Session& session) { Release(session.key); });
}

bool Ownership::Advance() {
  if (!finished_saves_.empty()) {
    const auto [key, saved] = std::move(finished_saves_.back());
    finished_saves_.pop_back();
    FinishSave(key, saved);
    return true;
  }
  if (context_.unused_keys.empty()) return false;
  const SessionKey key = std::move(context_.unused_keys.back());
  context_.unused_keys.pop_back();
  Claim& claim = claims_.at(key);
  if (claim.step != Step::kLeaving && !store_.files().IsBeingRemoved(key)) Leave(key, claim);
  return true;
}

void Ownership::FinishSave(const SessionKey& key, bool saved) {
  Claim& claim = claims_.at(key);
  Session* session = sessions_.Find(key);
  if (session == nullptr || !saved) {
    if (session != nullptr) session->leaving = false;
    return Open(key, claim);
  }
  claim.last_job = {
      .kind = FleetJob::Kind::kRelease,
      .replies = replies_.Latest(session->replies, context_.limits.max_queued_appends_per_session,
                                 kMaxMovedReplyBytes)};
  queues_.HandOver(*session);
}

void Ownership::LeaveIfUnused(const SessionKey& key) {
  if (!IsOpen(key) || sessions_.Find(key) != nullptr || store_.files().IsBeingRemoved(key)) return;
  if (!forks_.contains(key)) Leave(key, claims_.at(key));
}

void Ownership::Leave(const SessionKey& key, Claim& claim) {
  DirectoryEntry entry = directory_.Export(key);
  claim.step = Step::kLeaving;
  claim.last_job.key = key;
  claim.last_job.history = std::move(entry.history);
  if (entry.lost) claim.last_job.kind = FleetJob::Kind::kLose;
  Start(claim.last_job);
}

void Ownership::FinishLeaving(const SessionKey& key, const absl::Status& status) {
  --jobs_in_flight_;
  Claim& claim = claims_.at(key);
  for (OnAnswer& on_closed : std::exchange(claim.closes, {})) std::move(on_closed)({});
  std::vector<Visit> parked = Unpark(claim);
  std::optional<Refusal> refusal;
  if (!status.ok()) {
    refusal = claim.stuck = Unavailable(key, status.message());
    retries_.emplace_back(context_.now + kRetryPause, key);
  } else {
    // Waiting requests are refused, since claiming the session back at once would always beat the
    // peer that asked for it.
    if (claim.last_job.kind == FleetJob::Kind::kRelease) refusal = Moving(key);
    claims_.erase(key);
  }
  for (Visit& visit : parked) refusal ? std::move(visit)(refusal) : Park(key, std::move(visit));
}

absl::Time Ownership::NextRetry() const {
  return retries_.empty() ? absl::InfiniteFuture() : retries_.front().first;
}

void Ownership::RetryDue() {
  for (; NextRetry() <= context_.now; retries_.pop_front()) {
    Start(claims_.at(retries_.front().second).last_job);
  }
}

void Ownership::Start(FleetJob job) {
  jobs_.push_back(std::move(job));
  ++jobs_in_flight_;
}

}  // namespace rondo
