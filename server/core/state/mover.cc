#include "server/core/state/mover.h"

namespace rondo {
namespace {

// Where an eviction ends.
Tier Destination(const Session& session) {
  return session.tier == Tier::kHost ? Tier::kDisk : session.berth.home->tier;
}

bool LeavesHost(const Session& session) {
  return session.errand == Errand::kEvict && session.tier == Tier::kHost;
}

}  // namespace

Mover::Mover(Context& context, Placement& placement, Batcher& batcher, Archive& archive,
             std::span<std::byte> host_tier)
    : context_(context),
      placement_(placement),
      batcher_(batcher),
      archive_(archive),
      host_tier_(host_tier) {}

void Mover::Admit(Session& session, Berth berth) {
  session.berth = berth;
  session.tier = berth.home ? berth.home->tier : Tier::kDevice;
  session.move_since = context_.now;
  Charge(session, 1);
}

void Mover::Release(Session& session) {
  archive_.ReleaseLane(session);
  placement_.Release(session.key.model, session.berth);
  Charge(session, -1);
}

void Mover::Restore(Session& session) {
  if (!session.has_state) {
    placement_.FinishRestore(session.key.model, session.berth);
    MoveTo(session, Tier::kDevice);
    return context_.Touch(session);
  }
  Begin(session, Errand::kRestore);
  if (session.tier == Tier::kDisk) return archive_.RequestLane(session, /*awaited=*/true);
  batcher_.AddErrand(session, Batch::Kind::kImport);
}

void Mover::Evict(Session& session) {
  Begin(session, Errand::kEvict);
  session.move_since = context_.now;
  if (Destination(session) == Tier::kHost) return batcher_.AddErrand(session, Batch::Kind::kExport);
  if (session.saved()) return FinishEviction(session);
  archive_.RequestLane(session, /*awaited=*/true);
}

void Mover::Save(Session& session) {
  Begin(session, Errand::kSave);
  Snapshot(session);
}

void Mover::UseDiskLanes() {
  while (Session* session = archive_.GrantLane()) {
    if (!session->live) {
      Abandon(*session, absl::OkStatus());
    } else if (session->errand == Errand::kRestore) {
      archive_.Read(*session);
    } else if (session->errand == Errand::kEvict) {
      Snapshot(*session);
    } else if (!session->running) {
      Save(*session);
    }
  }
}

void Mover::Snapshot(Session& session) {
  archive_.Capture(session);
  if (session.tier == Tier::kHost) return Write(session, HostCopy(session));
  batcher_.AddErrand(session, Batch::Kind::kExport);
}

void Mover::Write(Session& session, std::byte* state) {
  if (!session.live) return Abandon(session, absl::OkStatus());
  archive_.Write(session, state);
  // The buffer has all that the write needs, so the session's work can go on.
  if (session.errand == Errand::kSave && session.tier == Tier::kDevice) End(session);
}

StateTransfer Mover::TransferOf(const Session& session) const {
  return {.slot = session.berth.slot,
          .state = session.disk_lane ? archive_.buffer(session) : HostCopy(session),
          .rewind = static_cast<int32_t>(session.draft.dropped),
          .draft_tokens = static_cast<int32_t>(session.draft.rewindable)};
}

void Mover::FinishTransfer(Session& session) {
  if (session.errand != Errand::kRestore) {
    return session.disk_lane ? Write(session, archive_.buffer(session)) : FinishEviction(session);
  }
  archive_.ReleaseLane(session);
  placement_.FinishRestore(session.key.model, session.berth);
  End(session);
  Report(session, Tier::kDevice, absl::OkStatus());
  MoveTo(session, Tier::kDevice);
}

void Mover::FinishDiskJob(Session& session, const absl::Status& status) {
  if (!status.ok()) return Abandon(session, status);
  if (session.errand == Errand::kRestore) return batcher_.AddErrand(session, Batch::Kind::kImport);
  archive_.ReleaseLane(session);
  if (session.errand == Errand::kEvict) return FinishEviction(session);
  End(session);
}

void Mover::FinishEviction(Session& session) {
  const Tier destination = Destination(session);
  End(session);
  if (session.tier == Tier::kDevice) {
    placement_.FinishEviction(session.key.model, session.berth);
    session.draft.dropped = 0;
  } else if (!session.queue.empty() || !placement_.Demote(session.key.model, session.berth)) {
    return;  // It is needed again, or new sessions have taken the room. That leaves a mere save.
  }
  Report(session, destination, absl::OkStatus());
  MoveTo(session, destination);
}

void Mover::Abandon(Session& session, const absl::Status& why) {
  if (session.errand == Errand::kRestore) {
    if (!why.ok()) Report(session, Tier::kDevice, why);
    placement_.CancelRestore(session.key.model, session.berth);
  } else if (session.errand == Errand::kEvict) {
    if (!why.ok()) Report(session, Destination(session), why);
    if (session.tier == Tier::kDevice) placement_.CancelEviction(session.key.model, session.berth);
  }
  archive_.ReleaseLane(session);
  End(session);
}

void Mover::Begin(Session& session, Errand errand) {
  session.errand = errand;
  session.turn.Leave();
  session.errand_turn.Leave();
  if (errand != Errand::kSave) session.resting.Leave();
  ++errands_;
  if (LeavesHost(session)) leaving_host_bytes_ += context_.ModelOf(session).parked_bytes;
}

void Mover::End(Session& session) {
  context_.Touch(session);
  if (!session.on_errand()) return;
  if (LeavesHost(session)) leaving_host_bytes_ -= context_.ModelOf(session).parked_bytes;
  --errands_;
  session.errand = Errand::kNone;
}

void Mover::MoveTo(Session& session, Tier tier) {
  Charge(session, -1);
  session.tier = tier;
  session.move_since = context_.now;
  Charge(session, 1);
}

void Mover::Report(const Session& session, Tier to, const absl::Status& status) const {
  context_.on_state_event({.kind = StateEvent::Kind::kMove,
                           .session = session.key,
                           .from = session.tier,
                           .to = to,
                           .bytes = context_.ModelOf(session).state_bytes,
                           .duration = context_.now - session.move_since,
                           .status = status});
}

void Mover::Charge(const Session& session, int64_t sessions) {
  const ModelPlan& model = context_.ModelOf(session);
  Census::TierUse& use = use_[static_cast<int>(session.tier)];
  use.sessions += sessions;
  use.bytes += sessions * (session.tier == Tier::kDevice ? model.slot_bytes : model.parked_bytes);
}

std::byte* Mover::HostCopy(const Session& session) const {
  return &host_tier_[session.berth.home->offset];
}

}  // namespace rondo
