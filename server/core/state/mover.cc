#include "server/core/state/mover.h"

#include <algorithm>
#include <iterator>

namespace rondo {
namespace {

SessionFile FileWithoutRecord(const Session& session) {
  return {.key = session.key,
          .position = session.position,
          .draft_tokens = static_cast<int32_t>(session.rewindable_tokens)};
}

}  // namespace

int64_t Mover::BufferBytes(std::span<const ModelPlan> models) {
  int64_t bytes = 0;
  for (const ModelPlan& model : models) {
    bytes = std::max(bytes, model.OffloadedBytes(kMaxTailPages + model.pages_per_part));
  }
  return bytes;
}

Mover::Mover(Context& context, Placement& placement, SessionFiles& files,
             std::span<std::byte> host_tier, std::span<std::byte> buffers)
    : context_(context),
      placement_(placement),
      files_(files),
      host_tier_(host_tier),
      models_(context.models.size()) {
  for (size_t offset = 0; offset < buffers.size(); offset += BufferBytes(context.models)) {
    lanes_.push_back({.buffer = &buffers[offset]});
  }
}

void Mover::Add(Session& session, Tier tier) {
  session.state.move_.tier = tier;
  session.state.move_.since = context_.now;
  Charge(session, 1);
}

bool Mover::Remove(Session& session) {
  if (session.state.phase() == Phase::kSaveReady) Settle(session);
  if (session.state.phase() != Phase::kSettled) return false;
  Charge(session, -1);
  return true;
}

void Mover::Restore(Session& session, absl::Time since) {
  State::Move& move = session.state.move_;
  if (!session.has_state) return Arrive(session);
  SetPhase(session, Phase::kRestoring);
  move.since = since;
  (move.tier == Tier::kDisk ? awaited_ : copies_in(session.key.model)).PushBack(move.turn);
}

void Mover::Evict(Session& session, Tier destination) {
  State::Move& move = session.state.move_;
  SetPhase(session, Phase::kEvicting);
  move.destination = destination;
  move.since = context_.now;
  if (destination == Tier::kHost) return copies_out(session.key.model).PushBack(move.turn);
  if (session.state.saved()) return FinishEviction(session);
  awaited_.PushBack(move.turn);
}

void Mover::StartRequestedSave(Session& session) {
  State& state = session.state;
  if (state.phase() == Phase::kSaveReady) return StartSave(session);
  if (state.phase() != Phase::kSettled) return;
  // After a failure of the device, only the host tier's states can still be written.
  if (state.saved() || (context_.failure && state.tier() != Tier::kHost)) {
    if (state.file_.save_requested) files_.PostponeSave(session);
    state.move_.turn.Unlink();
  } else if (state.file_.save_requested && state.tier() != Tier::kDisk) {
    (session.front<Save>() != nullptr ? awaited_ : background_).PushBack(state.move_.turn);
  }
}

void Mover::UseDiskLanes() {
  while (!awaited_.empty() || !background_.empty()) {
    const auto lane = std::ranges::find(lanes_, nullptr, &DiskLane::session);
    if (lane == lanes_.end()) return;
    const bool background = awaited_.empty() || (background_next_ && !background_.empty());
    background_next_ = !background;
    Session& session = *(background ? background_ : awaited_).PopFront();
    lane->session = &session;
    session.state.move_.disk_lane = static_cast<int>(lane - lanes_.begin());

    if (!session.live) {
      Abandon(session, absl::OkStatus());
    } else if (session.state.phase() == Phase::kRestoring) {
      StartReading(session);
    } else if (session.state.phase() == Phase::kEvicting) {
      StartWriting(session);
    } else if (session.running > 0) {
      SetPhase(session, Phase::kSaveReady);
    } else {
      StartSave(session);
    }
  }
}

void Mover::NoteCommit(Session& session, int64_t tokens, int64_t rewind) {
  int32_t& dropped = session.state.move_.dropped_tokens;
  dropped = tokens > 0 ? 0 : dropped + static_cast<int32_t>(rewind);
}

void Mover::StartSave(Session& session) {
  SetPhase(session, Phase::kSaveCopying);
  StartWriting(session);
}

void Mover::StartReading(Session& session) {
  LaneOf(session).file = FileWithoutRecord(session);
  ReadOrWritePart(session);
}

void Mover::StartWriting(Session& session) {
  DiskLane& lane = LaneOf(session);
  lane.file = FileWithoutRecord(session);
  lane.file.record = session.record;
  lane.version = SessionFiles::BeginSave(session);
  lane.since = context_.now;
  lane.next_page = session.state.file_.saved_pages;
  if (session.state.tier() == Tier::kHost) return ReadOrWritePart(session);
  copies_out(session.key.model).PushBack(session.state.move_.turn);
}

void Mover::ReadOrWritePart(Session& session) {
  DiskLane& lane = LaneOf(session);
  const Part part = PartOf(lane);
  const bool reads = session.state.phase() == Phase::kRestoring;
  DiskJob job{.kind = reads ? DiskJob::Kind::kRead : DiskJob::Kind::kWrite,
              .file = lane.file,
              .first_page = part.first};
  for (int64_t page = part.first; page < part.end; ++page) {
    job.sealed.push_back(PageMemory(session, page));
  }
  if (reads ? lane.first_part : part.end == part.sealed) {
    job.state = SlotMemory(session);
    for (int64_t page = part.sealed; page < part.all; ++page) {
      job.tail.push_back(PageMemory(session, page));
    }
  }
  lane.in_flight = true;
  jobs_.push_back(std::move(job));
}

void Mover::AddCopies(const Session& session, std::vector<StateTransfer>& states,
                      std::vector<PageTransfer>& pages) const {
  const State& state = session.state;
  const auto add_pages = [&](int64_t first, int64_t end) {
    for (int64_t page = first; page < end; ++page) {
      pages.push_back({.page = state.allocation_.pages[page], .host = PageMemory(session, page)});
    }
  };
  int64_t first_with_slot = 0;
  if (state.move_.disk_lane) {
    const DiskLane& lane = lanes_[*state.move_.disk_lane];
    const Part part = PartOf(lane);
    add_pages(part.first, part.end);
    if (!lane.first_part) return;
    first_with_slot = part.sealed;
  }
  add_pages(first_with_slot, context_.PagesOf(session));
  states.push_back({.slot = state.allocation_.slot,
                    .state = SlotMemory(session),
                    .rewind = state.dropped_tokens(),
                    .draft_tokens = static_cast<int32_t>(session.rewindable_tokens),
                    .position = static_cast<int64_t>(session.position)});
}

void Mover::FinishCopies(Session& session) {
  const Phase phase = session.state.phase();
  if (!session.live) return Abandon(session, absl::OkStatus());
  if (!session.state.move_.disk_lane) {
    return phase == Phase::kRestoring ? FinishRestore(session) : FinishEviction(session);
  }
  DiskLane& lane = LaneOf(session);
  lane.first_part = false;
  if (phase == Phase::kRestoring) {
    const Part part = PartOf(lane);
    if (part.end == part.sealed) return FinishRestore(session);
    lane.next_page = part.end;
  } else if (phase == Phase::kSaveCopying) {
    SetPhase(session, Phase::kSaveWriting);
  }
  ReadOrWritePart(session);
}

Session* Mover::FindDiskJob(const SessionKey& key) const {
  const auto lane = std::ranges::find_if(
      lanes_, [&](const DiskLane& each) { return each.in_flight && each.session->key == key; });
  return lane == lanes_.end() ? nullptr : lane->session;
}

void Mover::FinishDiskJob(Session& session, const absl::Status& status) {
  DiskLane& lane = LaneOf(session);
  lane.in_flight = false;
  const bool was_read = session.state.phase() == Phase::kRestoring;
  if (!was_read) disk_failing_ = !status.ok();
  if (!status.ok() || !session.live) return Abandon(session, status);

  ListHook& turn = session.state.move_.turn;
  if (was_read) return copies_in(session.key.model).PushBack(turn);
  if (const Part part = PartOf(lane); part.end < part.sealed) {
    lane.next_page = part.end;
    return copies_out(session.key.model).PushBack(turn);
  }
  FinishWriting(session, status);
  session.state.phase() == Phase::kEvicting ? FinishEviction(session) : Settle(session);
}

void Mover::FinishWriting(Session& session, const absl::Status& status) {
  const DiskLane& lane = LaneOf(session);
  Report(session, StateEvent::Kind::kSave, Tier::kDisk, lane.since, status);
  files_.EndSave(session, lane.file, lane.version, lane.since, status);
}

void Mover::FinishRestore(Session& session) {
  Report(session, StateEvent::Kind::kMove, Tier::kDevice, session.state.move_.since,
         absl::OkStatus());
  Settle(session);
  Arrive(session);
}

void Mover::Arrive(Session& session) {
  SetTier(session, Tier::kDevice);
  placement_.TrimReservation(session.state.allocation_);
}

void Mover::FinishEviction(Session& session) {
  State& state = session.state;
  const Tier destination = state.move_.destination;
  Settle(session);
  if (state.tier() == Tier::kDevice) {
    placement_.Offload(state.allocation_, destination, context_.PagesOf(session));
    state.move_.dropped_tokens = 0;
  } else if (!session.queue.empty() || !placement_.MoveToDisk(state.allocation_)) {
    return;  // It has new work, or the disk's budget is full. It stays, and is now saved.
  }
  Report(session, StateEvent::Kind::kMove, destination, state.move_.since, absl::OkStatus());
  SetTier(session, destination);
}

void Mover::Abandon(Session& session, const absl::Status& why) {
  State& state = session.state;
  const bool restoring = state.phase() == Phase::kRestoring;
  if (!why.ok() && !restoring && state.move_.disk_lane) FinishWriting(session, why);
  if (!why.ok() && (restoring || state.phase() == Phase::kEvicting)) {
    Report(session, StateEvent::Kind::kMove, restoring ? Tier::kDevice : state.move_.destination,
           state.move_.since, why);
  }
  if (restoring) placement_.Offload(state.allocation_, state.tier(), context_.PagesOf(session));
  Settle(session);
}

void Mover::Settle(Session& session) {
  if (const auto lane = std::exchange(session.state.move_.disk_lane, std::nullopt)) {
    lanes_[*lane] = {.buffer = lanes_[*lane].buffer};
  }
  SetPhase(session, Phase::kSettled);
}

void Mover::SetPhase(Session& session, Phase phase) {
  State::Move& move = session.state.move_;
  const auto change_in = [&](Phase counted) {
    return (phase == counted) - (move.phase == counted);
  };
  moves_ -= change_in(Phase::kSettled);
  const ModelPlan& model = context_.ModelOf(session);
  const int64_t pages = context_.PagesOf(session);
  if (move.tier == Tier::kHost) {
    leaving_host_bytes_ += change_in(Phase::kEvicting) * model.OffloadedBytes(pages);
  } else {
    models_[session.key.model].leaving_device_bytes +=
        change_in(Phase::kEvicting) * (model.slot_bytes + pages * model.page_bytes);
  }
  move.phase = phase;
  move.turn.Unlink();
  context_.MarkDirty(session);
}

// A state in the host tier is written from there, so its one part has every page that is left.
Mover::Part Mover::PartOf(const DiskLane& lane) const {
  const ModelPlan& model = context_.ModelOf(*lane.session);
  const PageCounts pages = model.PagesAt(lane.file.position, lane.file.draft_tokens);
  const bool buffered = lane.session->state.tier() != Tier::kHost;
  return {.first = lane.next_page,
          .end = buffered ? std::min(pages.sealed, lane.next_page + model.pages_per_part)
                          : pages.sealed,
          .sealed = pages.sealed,
          .all = pages.held};
}

std::byte* Mover::SlotMemory(const Session& session) const {
  const State& state = session.state;
  if (state.move_.disk_lane && state.tier() != Tier::kHost) {
    return lanes_[*state.move_.disk_lane].buffer;
  }
  return &host_tier_[*state.allocation_.reservation->host_slot];
}

std::byte* Mover::PageMemory(const Session& session, int64_t index) const {
  const State& state = session.state;
  if (!state.move_.disk_lane || state.tier() == Tier::kHost) {
    return &host_tier_[state.allocation_.reservation->host_pages[index]];
  }
  const DiskLane& lane = lanes_[*state.move_.disk_lane];
  const Part part = PartOf(lane);
  const int64_t place =
      index >= part.sealed ? index - part.sealed : kMaxTailPages + index - part.first;
  return lane.buffer + context_.ModelOf(session).OffloadedBytes(place);
}

void Mover::SetTier(Session& session, Tier tier) {
  Charge(session, -1);
  Add(session, tier);
}

void Mover::Charge(const Session& session, int64_t sign) {
  const ModelPlan& model = context_.ModelOf(session);
  const bool on_device = session.state.tier() == Tier::kDevice;
  const int64_t pages = on_device ? 0 : context_.PagesOf(session);
  SchedulerStats::TierUse& use = use_[static_cast<int>(session.state.tier())];
  use.sessions += sign;
  use.pages += sign * pages;
  use.bytes += sign * (on_device ? model.slot_bytes : model.OffloadedBytes(pages));
}

void Mover::Report(const Session& session, StateEvent::Kind kind, Tier to, absl::Time since,
                   const absl::Status& status) const {
  const ModelPlan& model = context_.ModelOf(session);
  int64_t pages = context_.PagesOf(session);
  if (kind == StateEvent::Kind::kSave) {
    pages = PartOf(lanes_[*session.state.move_.disk_lane]).all - session.state.file_.saved_pages;
  }
  context_.on_state_event({.kind = kind,
                           .session = session.key,
                           .from = session.state.tier(),
                           .to = to,
                           .bytes = model.state_bytes + pages * model.page_bytes,
                           .duration = context_.now - since,
                           .status = status});
}

}  // namespace rondo
