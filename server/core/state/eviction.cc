// The store's policy: which sessions leave a tier, and when.

#include <algorithm>
#include <iterator>
#include <numeric>

#include "server/core/state/state_store.h"

namespace rondo {

// Evicting any model's session frees room for pages, but only one of the same model is sure to free
// a slot.
bool StateStore::EvictFor(const Session& session, const Shortage& shortage, bool may_use_disk) {
  const auto evict_from = [&](int model) {
    return EvictIdle(model, may_use_disk,
                     [&](const Session& other) { return &other != &session; }) != nullptr;
  };
  if (shortage.of_slots) return evict_from(session.key.model);

  std::vector<int> longest_idle_first(models_.size());
  std::iota(longest_idle_first.begin(), longest_idle_first.end(), 0);
  std::ranges::stable_sort(longest_idle_first, {}, [this](int model) {
    const Session* oldest = models_[model].idle.front();
    return oldest != nullptr ? oldest->state.idle_since_ : absl::InfiniteFuture();
  });
  return std::ranges::any_of(longest_idle_first, evict_from);
}

// Whether the evictions under way will free enough for the sessions of this model that wait.
bool StateStore::EvictionsCover(int model, const Shortage& shortage) const {
  if (shortage.of_slots) {
    const int64_t slots =
        std::min(models_[model].waiting.size(), context_.models[model].spare_slots());
    return mover_.leaving_device_bytes(model) >= slots * shortage.bytes;
  }
  int64_t bytes = 0;
  for (int each = 0; each < std::ssize(models_); ++each) bytes += mover_.leaving_device_bytes(each);
  return bytes >= shortage.bytes;
}

// Requires that no idle session can be evicted now.
bool StateStore::MayYetFreePages(const Session& session) const {
  const auto may_leave = [&](const Session& other) {
    return &other != &session && (!other.live || other.is_sessionless() ||
                                  placement_.MayBeEvictable(other.state.allocation_));
  };
  const auto may_leave_once_saved = [&](const Session& other) {
    return other.state.phase() != State::Phase::kSettled && may_leave(other);
  };
  for (int model = 0; model < std::ssize(models_); ++model) {
    if (mover_.leaving_device_bytes(model) > 0 || FindIdle(model, may_leave_once_saved))
      return true;
  }
  return mover_.leaving_host_bytes() > 0 || cache_.entries().in_use() ||
         busy_.Find(may_leave) != nullptr;
}

bool StateStore::Preempt(Session& session) {
  if (context_.now - session.state.move_.since < kTimeSlice) return false;
  bool is_wanted = false;
  for (int model = 0; model < std::ssize(models_); ++model) {
    const std::optional<Shortage>& shortage = models_[model].shortage;
    is_wanted |= shortage && (!shortage->of_slots || model == session.key.model) &&
                 !EvictionsCover(model, *shortage);
  }
  const std::optional<Tier> destination =
      is_wanted ? PrepareEviction(session, /*may_use_disk=*/true) : std::nullopt;
  if (destination) Evict(session, *destination);
  return destination.has_value();
}

// A session on the device that cannot be pinned for lack of a slot is using a spare one.
void StateStore::RefillSpareSlots(int model) {
  // A failing disk is tried only for those who wait, since each failure sends them away.
  const bool may_use_disk = !mover_.disk_failing() || !models_[model].waiting.empty();
  while (Session* session = models_[model].unpinned.front()) {
    if (placement_.Pin(session->state.allocation_)) {
      session->state.unpinned_.Unlink();
      continue;
    }
    if (placement_.CanPinSlot(model)) return;
    const Session* evicted = EvictIdle(model, may_use_disk, [](const Session&) { return true; });
    if (evicted == nullptr) return;
    EvictOtherModels(model, evicted->state.idle_since_);
  }
}

// Evicts other models' sessions that have been idle for longer. Their room comes too late for the
// present eviction, but may spare this model its next.
void StateStore::EvictOtherModels(int model, absl::Time idle_before) {
  const auto is_older = [&](const Session& other) { return other.state.idle_since_ < idle_before; };
  int64_t bytes = context_.models[model].slot_bytes;
  for (int other = 0; other < std::ssize(models_); ++other) {
    while (other != model && bytes > 0 && EvictIdle(other, !mover_.disk_failing(), is_older)) {
      bytes -= context_.models[other].slot_bytes;
    }
  }
}

void StateStore::TrimHostTier() {
  if (mover_.disk_failing() || context_.stopping) return;
  const OffloadSpace& below = placement_.below();
  while (below.free_host_bytes() + mover_.leaving_host_bytes() <
         context_.limits.host_tier_bytes / 8) {
    // It passes over at most one session for each of the disk's lanes.
    Session* session = idle_on_host_.Find(
        [](const Session& each) { return each.state.phase() == State::Phase::kSettled; });
    if (session == nullptr ||
        mover_.leaving_host_bytes() +
                context_.ModelOf(*session).OffloadedBytes(context_.PagesOf(*session)) >
            below.free_disk_bytes()) {
      return;
    }
    Evict(*session, Tier::kDisk);
  }
}

// When the tiers below are nearly full, most pinned sessions are too large for them. So this tries
// only the few longest idle, and then those that have reservations.
Session* StateStore::FindIdle(int model, absl::FunctionRef<bool(Session&)> test) const {
  constexpr int kLongestIdle = 16;
  const SessionList& idle = models_[model].idle;
  int failed = 0;
  Session* found = idle.Find([&](Session& each) { return test(each) || ++failed == kLongestIdle; });
  if (failed < kLongestIdle) return found;
  return models_[model].unpinned.Find(
      [&](Session& each) { return each.state.lru_.in(idle) && test(each); });
}

// Returns the session that is leaving, or null.
Session* StateStore::EvictIdle(int model, bool may_use_disk,
                               absl::FunctionRef<bool(Session&)> is_eligible) {
  std::optional<Tier> destination;
  Session* session = FindIdle(model, [&](Session& each) {
    if (is_eligible(each)) destination = PrepareEviction(each, may_use_disk);
    return destination.has_value();
  });
  if (session != nullptr) Evict(*session, *destination);
  return session;
}

std::optional<Tier> StateStore::PrepareEviction(Session& session, bool may_use_disk) {
  if (!session.has_state || session.is_sessionless() ||
      session.state.phase() != State::Phase::kSettled) {
    return std::nullopt;
  }
  Session* successor = models_[session.key.model].unpinned.front();
  return placement_.PrepareEviction(session.state.allocation_,
                                    successor != nullptr ? &successor->state.allocation_ : nullptr,
                                    may_use_disk);
}

void StateStore::Evict(Session& session, Tier destination) {
  // PrepareEviction may have pinned the first unpinned session in exchange for this one.
  Session* successor = models_[session.key.model].unpinned.front();
  if (successor != nullptr && successor->state.allocation_.pinned)
    successor->state.unpinned_.Unlink();
  State& state = session.state;
  for (ListHook* hook : {&state.lru_, &state.waiting_, &state.unpinned_}) hook->Unlink();
  mover_.Evict(session, destination);
}

}  // namespace rondo
