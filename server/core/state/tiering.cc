#include "server/core/state/tiering.h"

#include <algorithm>
#include <iterator>

namespace rondo {
namespace {

// A child's first work is done by its parent's job, and a save is an errand.
bool HasJob(Session& session) {
  const auto* arrival = session.front<Arrival>();
  if (arrival != nullptr) return arrival->parent == nullptr;
  return !session.queue.empty() && session.front<Save>() == nullptr;
}

Session* ChildWithoutSlot(Session& session) {
  const auto* fork = session.front<QueuedFork>();
  return fork != nullptr && !fork->child->berth.has_slot() ? fork->child : nullptr;
}

int SlotsLacking(Session& session) {
  return (session.berth.has_slot() ? 0 : 1) + (ChildWithoutSlot(session) != nullptr ? 1 : 0);
}

// It passes over at most one session for each of the disk's lanes.
Session* LongestResting(const Line& line) {
  return line.Find([](const Session& session) { return !session.disk_lane; });
}

}  // namespace

Tiering::Tiering(Context& context, Placement& placement, Mover& mover, Archive& archive)
    : context_(context),
      placement_(placement),
      mover_(mover),
      archive_(archive),
      models_(context.models.size()) {}

bool Tiering::Prepare(Session& session) {
  if (session.on_errand() || !AttendToSave(session)) return false;
  Line& waiting = models_[session.key.model].waiting;

  // A file is rewritten whole, so even a change to its record alone takes the state up and down.
  const bool needs_device = HasJob(session) || (session.save_wanted && session.tier == Tier::kDisk);
  const bool waits = needs_device && SlotsLacking(session) > 0;
  if (waits) {
    if (!session.turn.in(waiting) && !session.berth.has_slot()) session.move_since = context_.now;
    waiting.Join(session.turn);
  } else if (session.turn.in(waiting)) {
    session.turn.Leave();
  }

  if (waits ? session.tier == Tier::kDevice : session.queue.empty()) {
    Rest(session);
    return false;
  }
  session.resting.Leave();
  return needs_device && !waits && (session.turn.linked() || !MakeWay(session));
}

bool Tiering::AttendToSave(Session& session) {
  if (session.disk_lane) {
    if (archive_.captured(session)) return true;
    mover_.Save(session);  // The lane came while the session was running.
    return false;
  }
  // After a failure of the device, only the host tier's states can still be written.
  if (session.saved() || (context_.failure && session.tier != Tier::kHost)) {
    if (session.save_wanted) archive_.PutOffSave(session);
    session.errand_turn.Leave();
  } else if (session.save_wanted && session.tier != Tier::kDisk) {
    archive_.RequestLane(session, /*awaited=*/session.front<Save>() != nullptr);
  }
  return true;
}

void Tiering::Rest(Session& session) {
  if (session.tier == Tier::kDisk || session.resting.linked()) return;
  session.resting_since = context_.now;
  Line& line = session.tier == Tier::kHost ? resting_on_host_ : models_[session.key.model].resting;
  line.Join(session.resting);
}

bool Tiering::MakeWay(Session& session) {
  const int model = session.key.model;
  const bool is_wanted = !models_[model].waiting.empty() && models_[model].resting.empty();
  // A prefill would hold on to its spare, and a fork to its child's slot.
  const bool can_go = session.has_state && !session.disk_lane && session.spare == kNoSlot &&
                      session.front<QueuedFork>() == nullptr;
  if (!is_wanted || !can_go || context_.now - session.move_since < kTurn ||
      !placement_.AssignVacatedHome(model, session.berth, /*may_use_disk=*/true)) {
    return false;
  }
  mover_.Evict(session);
  return true;
}

void Tiering::Advance() {
  if (!context_.failure) {
    for (int model = 0; model < std::ssize(models_); ++model) {
      LendSlots(model);
      RegainSlots(model);
      LendSlots(model);  // Regaining a slot need not take a job.
    }
    TrimHostTier();
  }
  mover_.UseDiskLanes();
}

// A fork gets both of its slots at once, so that no two can each hold one and wait for another.
void Tiering::LendSlots(int model) {
  Line& waiting = models_[model].waiting;
  while (!waiting.empty() &&
         SlotsLacking(*waiting.front()) <= placement_.free_transit_slots(model)) {
    Session& session = *waiting.PopFront();
    session.resting.Leave();
    context_.Touch(session);
    if (Session* child = ChildWithoutSlot(session)) placement_.Lend(model, child->berth);
    if (session.berth.has_slot()) continue;
    placement_.Lend(model, session.berth);
    mover_.Restore(session);
  }
}

void Tiering::RegainSlots(int model) {
  // A failing disk is tried only for those who wait, since each failure sends them away.
  const bool may_use_disk = !archive_.failing() || !models_[model].waiting.empty();
  while (placement_.Refill(model)) {
    Session* session = LongestResting(models_[model].resting);
    if (session == nullptr || !placement_.AssignVacatedHome(model, session->berth, may_use_disk)) {
      return;
    }
    mover_.Evict(*session);
    DisplaceOthers(model, session->resting_since);
  }
}

// The room comes too late for this eviction, but can spare the model its next.
void Tiering::DisplaceOthers(int model, absl::Time idle_before) {
  int64_t bytes = context_.models[model].slot_bytes;
  for (int other = 0; other < std::ssize(models_); ++other) {
    while (other != model && bytes > 0) {
      Session* session = LongestResting(models_[other].resting);
      if (session == nullptr || session->resting_since >= idle_before ||
          !placement_.AssignNewHome(other, session->berth, !archive_.failing())) {
        break;
      }
      bytes -= context_.models[other].slot_bytes;
      mover_.Evict(*session);
    }
  }
}

void Tiering::TrimHostTier() {
  if (archive_.failing() || context_.stopping) return;
  while (placement_.free_host_bytes() + mover_.leaving_host_bytes() <
         context_.limits.host_tier_bytes / 8) {
    Session* session = LongestResting(resting_on_host_);
    if (session == nullptr ||
        mover_.leaving_host_bytes() + context_.ModelOf(*session).parked_bytes >
            placement_.free_disk_bytes()) {
      return;
    }
    mover_.Evict(*session);
  }
}

std::vector<Session*> Tiering::TakeWaiting(int model) {
  std::vector<Session*> sessions;
  while (Session* session = models_[model].waiting.PopFront()) sessions.push_back(session);
  return sessions;
}

bool Tiering::idle() const {
  return std::ranges::all_of(models_, [](const Model& model) { return model.waiting.empty(); });
}

}  // namespace rondo
