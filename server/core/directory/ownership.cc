#include "server/core/directory/ownership.h"

#include <iterator>
#include <string_view>

namespace rondo {
namespace {

// Of the replies that go with a session. The retries that matter are those of its latest requests.
constexpr int64_t kMaxMovedReplyBytes = 8 * kMiB;

Refusal Unavailable(const SessionKey& key, std::string_view cause) {
  return Refuse(Reason::kSessionUnavailable, "session ", Quote(key.id),
                " is unavailable for now: ", cause);
}

}  // namespace

Ownership::Ownership(Context& context, SessionTable& sessions, ReplyCache& replies,
                     Placement& placement, Archive& archive, Mover& mover, Queues& queues)
    : context_(context),
      sessions_(sessions),
      replies_(replies),
      placement_(placement),
      archive_(archive),
      mover_(mover),
      queues_(queues) {}

bool Ownership::IsOpen(const SessionKey& key) const {
  const auto found = holds_.find(key);
  return found != holds_.end() && found->second.stage == Stage::kOpen;
}

void Ownership::Park(const SessionKey& key, Visit visit) {
  const auto found = holds_.find(key);
  const bool is_new = found == holds_.end();
  if (auto refusal = CheckRoom(is_new ? nullptr : &found->second)) {
    return std::move(visit)(std::move(refusal));
  }
  if (is_new) Start({.kind = FleetJob::Kind::kClaim, .key = key});
  holds_[key].parked.push_back(std::move(visit));
  ++parked_;
}

std::optional<Refusal> Ownership::CheckRoom(const Hold* hold) const {
  const Limits& limits = context_.limits;
  if (context_.failure) return context_.failure;
  if (context_.stopping) return ShuttingDown();
  if (hold != nullptr && hold->stuck) return hold->stuck;
  if (hold != nullptr && std::ssize(hold->parked) >= limits.max_queued_appends_per_session) {
    return Refuse(Reason::kOverloaded, "max_queued_appends_per_session (",
                  limits.max_queued_appends_per_session, ") requests wait for the session to move");
  }
  if (parked_ < limits.max_queued_appends) return std::nullopt;
  return Refuse(Reason::kOverloaded, "max_queued_appends (", limits.max_queued_appends,
                ") requests wait for sessions to move");
}

std::vector<Ownership::Visit> Ownership::Unpark(Hold& hold) {
  parked_ -= std::ssize(hold.parked);
  return std::exchange(hold.parked, {});
}

// The child's key is kept open meanwhile, unless it turns out to have a session, and that goes.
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
  Hold& hold = holds_.at(key);
  if (!claimed.ok()) {
    hold.stage = Stage::kLeaving;
    hold.last_job = {.kind = FleetJob::Kind::kUndoClaim, .key = key};
    Start(hold.last_job);
    for (Visit& visit : Unpark(hold))
      std::move(visit)(Unavailable(key, claimed.status().message()));
    return;
  }

  sessions_.Enter(key, std::move(claimed->entry));
  if (claimed->session) {
    Session& session = sessions_.Load(*std::move(claimed->session));
    mover_.Admit(session, placement_.PlaceOnDisk(key.model));
    Archive::Adopt(session);
    for (ReplyCache::Reply& reply : claimed->replies)
      replies_.Add(session.replies, std::move(reply));
    context_.Touch(session);
  }
  Open(key, hold);
}

void Ownership::Open(const SessionKey& key, Hold& hold) {
  hold.stage = Stage::kOpen;
  for (Visit& visit : Unpark(hold)) Await(key, std::move(visit));
  LeaveIfUnused(key);
}

OnAnswer Ownership::AfterLeaving(const SessionKey& key, OnAnswer on_closed) {
  if (!context_.in_fleet) return on_closed;
  return [this, key, on_closed = std::move(on_closed)](Answer answer) mutable {
    // Only the close that has just removed a file is sure to be followed by a leaving.
    if (answer.refusal || !archive_.IsDoomed(key)) return std::move(on_closed)(std::move(answer));
    holds_.at(key).closes.push_back(std::move(on_closed));
  };
}

void Ownership::Release(const SessionKey& key) {
  if (!IsOpen(key) || context_.failure) return;
  Session* session = sessions_.Find(key);
  if (session == nullptr) return archive_.RetryRemoval(key);

  holds_.at(key).stage = Stage::kSaving;
  session->leaving = true;
  // It came back from a crash, and its file may not yet say in which epoch.
  if (session->rolled_back && session->version == 0) archive_.MarkChanged(*session);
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
  if (context_.vacated.empty()) return false;
  const SessionKey key = std::move(context_.vacated.back());
  context_.vacated.pop_back();
  Hold& hold = holds_.at(key);
  if (hold.stage != Stage::kLeaving && !archive_.IsDoomed(key)) Leave(key, hold);
  return true;
}

void Ownership::FinishSave(const SessionKey& key, bool saved) {
  Hold& hold = holds_.at(key);
  Session* session = sessions_.Find(key);
  if (session == nullptr || !saved) {
    if (session != nullptr) session->leaving = false;
    return Open(key, hold);
  }
  hold.last_job = {
      .kind = FleetJob::Kind::kRelease,
      .replies = replies_.Latest(session->replies, context_.limits.max_queued_appends_per_session,
                                 kMaxMovedReplyBytes)};
  queues_.HandOver(*session);
}

void Ownership::LeaveIfUnused(const SessionKey& key) {
  if (!IsOpen(key) || sessions_.Find(key) != nullptr || archive_.IsDoomed(key)) return;
  if (!forks_.contains(key)) Leave(key, holds_.at(key));
}

void Ownership::Leave(const SessionKey& key, Hold& hold) {
  DirectoryEntry entry = sessions_.Exit(key);
  hold.stage = Stage::kLeaving;
  hold.last_job.key = key;
  hold.last_job.history = std::move(entry.history);
  if (entry.lost) hold.last_job.kind = FleetJob::Kind::kLose;
  Start(hold.last_job);
}

void Ownership::FinishLeaving(const SessionKey& key, const absl::Status& status) {
  --jobs_in_flight_;
  Hold& hold = holds_.at(key);
  for (OnAnswer& on_closed : std::exchange(hold.closes, {})) std::move(on_closed)({});
  std::vector<Visit> parked = Unpark(hold);
  std::optional<Refusal> refusal;
  if (!status.ok()) {
    refusal = hold.stuck = Unavailable(key, status.message());
    retries_.emplace_back(context_.now + kRetryPause, key);
  } else {
    // To claim it back at once would be to beat the peer that asked for it, every time.
    if (hold.last_job.kind == FleetJob::Kind::kRelease) refusal = Moving(key);
    holds_.erase(key);
  }
  for (Visit& visit : parked) refusal ? std::move(visit)(refusal) : Park(key, std::move(visit));
}

absl::Time Ownership::NextRetry() const {
  return retries_.empty() ? absl::InfiniteFuture() : retries_.front().first;
}

void Ownership::RetryDue() {
  for (; NextRetry() <= context_.now; retries_.pop_front()) {
    Start(holds_.at(retries_.front().second).last_job);
  }
}

void Ownership::Start(FleetJob job) {
  jobs_.push_back(std::move(job));
  ++jobs_in_flight_;
}

}  // namespace rondo
