// The store's verbs. eviction.cc has its policy.

#include "server/core/state/state_store.h"

#include <algorithm>
#include <iterator>

#include "kernels/round_up.h"

namespace rondo {
namespace {

int64_t HostTierBytes(const Limits& limits) {
  return RoundUp(limits.host_tier_bytes, kStagingAlignment);
}

}  // namespace

int64_t StateStore::MemoryBytes(std::span<const ModelPlan> models, const Limits& limits,
                                bool has_disk) {
  return HostTierBytes(limits) + (has_disk ? limits.disk_lanes * Mover::BufferBytes(models) : 0);
}

StateStore::StateStore(Context& context, std::span<std::byte> memory, bool has_disk)
    : context_(context),
      placement_(context.models, context.limits, has_disk),
      files_(context, has_disk),
      mover_(context, placement_, files_, memory.first(context.limits.host_tier_bytes),
             memory.first(MemoryBytes(context.models, context.limits, has_disk))
                 .subspan(HostTierBytes(context.limits))),
      models_(context.models.size()) {}

Refusal StateStore::NoRoom(std::string_view purpose) const {
  const Limits& limits = context_.limits;
  return Refuse(Reason::kPoolFull, "no tier has room for ", purpose, ": state_pool_bytes is ",
                limits.state_pool_bytes, ", host_tier_bytes is ", limits.host_tier_bytes,
                files_.has_disk()
                    ? absl::StrCat(", and disk_tier_bytes is ", limits.disk_tier_bytes)
                    : ", and there is no state folder");
}

void StateStore::Add(Session& session, Allocation allocation) {
  Tier tier = Tier::kDevice;
  if (!allocation.pinned) tier = allocation.reservation->host_slot ? Tier::kHost : Tier::kDisk;
  session.state.allocation_ = std::move(allocation);
  mover_.Add(session, tier);
}

void StateStore::AddSaved(Session& session, int64_t reusable_pages) {
  Add(session, placement_.ReserveOnDisk(session.key.model, context_.PagesOf(session)));
  SessionFiles::Adopt(session, reusable_pages);
  context_.Touch(session);
}

bool StateStore::Acquire(Session& session, std::optional<Demand> demand, bool may_evict) {
  State& state = session.state;
  if (!state.blocked()) mover_.AttendToSave(session);
  const bool for_work = demand.has_value();
  // A save rewrites the slot, so even a change to the record alone takes the state up and down.
  if (!for_work && state.file_.save_wanted && state.tier() == Tier::kDisk) {
    demand = {.tokens = static_cast<int64_t>(Number(session.position))};
  }
  if (!demand || state.blocked()) state.waiting_.Leave();
  if (state.blocked()) return false;

  const bool has_room = demand && Request(session, *demand);
  if (state.blocked()) return false;
  UpdateLines(session, /*idle=*/demand ? !has_room : session.queue.empty());
  if (!for_work || !has_room) return false;
  // A prefill would lose its progress, and a fork its child's room.
  return !(may_evict && !demand->prefill && demand->child == nullptr && MakeWay(session));
}

bool StateStore::Request(Session& session, const Demand& demand) {
  State& state = session.state;
  if (Placement::Has(state.allocation_, NeedOf(session, demand)) &&
      (demand.child == nullptr || demand.child->state.allocation_.slot != kNoSlot)) {
    state.waiting_.Leave();
    return true;
  }
  state.demand_ = demand;
  if (state.waiting_.linked()) return false;

  state.waiting_since_ = context_.now;
  Model& model = models_[session.key.model];
  if (demand.prefill &&
      (FreePrefillSlots(session.key.model) == 0 || !model.waiting_to_prefill.empty())) {
    model.waiting_to_prefill.Join(state.waiting_);
  } else if (!model.waiting.empty() || TryAcquire(session)) {
    model.waiting.Join(state.waiting_);
  }
  return !state.waiting_.linked();
}

Placement::Need StateStore::NeedOf(const Session& session, const Demand& demand) const {
  Placement::Need need{.scratch = demand.prefill};
  if (context_.ModelOf(session).page_bytes == 0) return need;
  need.pages = std::max(PagesFor(demand.tokens), context_.PagesOf(session));
  if (demand.prefill && demand.rewind > 0) {
    need.first_copied = SealedPages(static_cast<int64_t>(Number(session.position)), demand.rewind);
    need.end_copied = context_.PagesOf(session);
  }
  return need;
}

int64_t StateStore::FreePrefillSlots(int model) const {
  return context_.models[model].prefill_slots - placement_.scratch_slots(model);
}

std::optional<StateStore::Shortage> StateStore::TryAcquire(Session& session) {
  State& state = session.state;
  const Demand& demand = state.demand_;
  const Placement::Need need = NeedOf(session, demand);
  Session* child = demand.child;
  const std::optional<Shortage> shortage =
      child == nullptr
          ? placement_.Acquire(state.allocation_, need)
          : placement_.AcquireForFork(state.allocation_, need, child->state.allocation_,
                                      context_.SealedPagesOf(session));
  if (shortage) return shortage;

  for (Session* placed : {&session, child}) {
    if (placed == nullptr) continue;
    if (placed->state.tier() == Tier::kDevice) {
      placement_.TrimReservation(placed->state.allocation_);
    } else {
      mover_.Restore(*placed, state.waiting_since_);
    }
    UpdateLines(*placed, /*idle=*/false);
  }
  return std::nullopt;
}

void StateStore::UpdateLines(Session& session, bool idle) {
  State& state = session.state;
  Model& model = models_[session.key.model];
  const bool on_device = state.tier() == Tier::kDevice && state.allocation_.slot != kNoSlot;
  if (on_device && !state.allocation_.pinned) {
    model.unpinned.Join(state.unpinned_);
  } else {
    state.unpinned_.Leave();
  }

  Line* line = nullptr;
  if (state.allocation_.slot != kNoSlot) {
    line = idle ? &model.idle : &busy_;
  } else if (state.tier() == Tier::kHost && session.queue.empty()) {
    line = &idle_on_host_;
  }
  if (line == nullptr) return state.lru_.Leave();
  if (!state.lru_.in(*line)) state.idle_since_ = context_.now;
  line->Join(state.lru_);
}

void StateStore::Commit(Session& session, int64_t tokens, int64_t rewind) {
  Allocation& allocation = session.state.allocation_;
  if (allocation.scratch != kNoSlot) Placement::SwapInPrefill(allocation);
  Mover::NoteCommit(session, tokens, rewind);
  files_.MarkChanged(session);
}

void StateStore::Release(Session& session) {
  State& state = session.state;
  state.waiting_.Leave();
  placement_.Trim(state.allocation_, state.tier(), context_.PagesOf(session));
}

void StateStore::OnEnded(Session& session, bool keep_file) {
  files_.OnEnded(session, keep_file);
  State& state = session.state;
  state.waiting_.Leave();
  state.unpinned_.Leave();
  // Its room is about to be freed, which those that wait for room can count on.
  busy_.Join(state.lru_);
}

bool StateStore::Free(Session& session) {
  if (!mover_.Remove(session)) return false;
  placement_.Free(session.state.allocation_);
  files_.OnDestroyed(session);
  return true;
}

void StateStore::Advance() {
  if (!context_.failure) {
    for (int model = 0; model < std::ssize(models_); ++model) {
      ServeWaiting(model);
      RestockSpares(model);
    }
    TrimHostTier();
  }
  mover_.UseDiskLanes();
}

void StateStore::ServeWaiting(int index) {
  Model& model = models_[index];
  for (int64_t free = FreePrefillSlots(index); free > 0 && !model.waiting_to_prefill.empty();
       --free) {
    model.waiting.Join(model.waiting_to_prefill.front()->state.waiting_);
  }

  model.shortage.reset();
  while (Session* session = model.waiting.front()) {
    State& state = session->state;
    if (state.demand_.prefill && FreePrefillSlots(index) == 0) {
      model.waiting_to_prefill.Join(state.waiting_);
      continue;
    }
    const std::optional<Shortage> shortage = TryAcquire(*session);
    if (!shortage) {
      state.waiting_.Leave();
      context_.Touch(*session);
      continue;
    }
    if (EvictionsCover(index, *shortage)) return;
    if (EvictFor(*session, *shortage)) continue;
    if (shortage->of_slots || MayYetFreePages(*session)) {
      model.shortage = shortage;
      return;
    }
    RefuseWaiting(
        *session, Failure::Scope::kFrontWork,
        NoRoom(absl::StrCat(state.demand_.tokens, " tokens in session ", Quote(session->key.id))));
    return;  // The next in line has its turn once this one is settled.
  }
}

void StateStore::RefuseWaiting(Session& session, Failure::Scope scope, Refusal refusal) {
  session.state.waiting_.Leave();
  files_.PutOffSave(session);
  failures_.push_back({&session, scope, std::move(refusal)});
  context_.Touch(session);
}

// Work that needs a failed job is refused, rather than left to wait for a disk that may never mend.
void StateStore::FinishDiskJob(const SessionKey& key, const absl::Status& status) {
  Session* session = mover_.FindDiskJob(key);
  if (session == nullptr) return files_.FinishRemoval(key, status);
  const State::Phase phase = session->state.phase();
  const bool was_making_room =
      phase == State::Phase::kEvicting && session->state.tier() == Tier::kDevice;
  mover_.FinishDiskJob(*session, status);
  if (status.ok() || !session->live) return;

  files_.PutOffSave(*session);
  if (phase == State::Phase::kRestoring) {
    return failures_.push_back(
        {session, absl::IsDataLoss(status) ? Failure::Scope::kSession : Failure::Scope::kAllWork,
         Refuse(Reason::kDiskFailed, "cannot read session ", Quote(key.id),
                " for now: ", status.message())});
  }
  failures_.push_back(
      {session, Failure::Scope::kSave,
       Refuse(Reason::kDiskFailed, "cannot save session ", Quote(key.id), ": ", status.message())});
  if (!was_making_room) return;
  // The status's message may name the file of another identity's session.
  const Refusal no_room =
      Refuse(Reason::kDiskFailed,
             "the device has no room for now, since no session can move to the disk: ",
             absl::StatusCodeToString(status.code()));
  for (Model& model : models_) {
    while (Session* waiting = model.waiting.front()) {
      RefuseWaiting(*waiting, Failure::Scope::kAllWork, no_room);
    }
  }
}

std::vector<DiskJob> StateStore::TakeDiskJobs() {
  std::vector<DiskJob> jobs = mover_.TakeDiskJobs();
  std::ranges::move(files_.TakeRemovals(), std::back_inserter(jobs));
  return jobs;
}

void StateStore::OnDeviceFailed() {
  for (Model& model : models_) {
    model.shortage.reset();
    while (Session* session = model.waiting.PopFront()) context_.Touch(*session);
  }
}

bool StateStore::idle() const {
  return mover_.idle() && files_.idle() &&
         std::ranges::all_of(models_, [](const Model& model) { return model.waiting.empty(); });
}

void StateStore::Count(Census& census) const {
  mover_.Count(census);
  placement_.Count(census);
  census.unsaved_sessions = files_.unsaved_sessions();
  census.oldest_unsaved_change = files_.oldest_unsaved_change();
}

}  // namespace rondo
