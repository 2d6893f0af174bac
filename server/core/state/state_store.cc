// How sessions get and give up their room. eviction.cc chooses which ones to evict.

#include "server/core/state/state_store.h"

#include <algorithm>
#include <iterator>

#include "kernels/round_up.h"

namespace rondo {
namespace {

int64_t HostTierBytes(const Limits& limits) {
  return RoundUp(limits.host_tier_bytes, kStagingAlignment);
}

int64_t HostTierAndCacheBytes(const Limits& limits) {
  return HostTierBytes(limits) + RoundUp(limits.prefix_cache_host_bytes, kStagingAlignment);
}

}  // namespace

int64_t StateStore::MemoryBytes(std::span<const ModelPlan> models, const Limits& limits,
                                bool has_disk) {
  return HostTierAndCacheBytes(limits) +
         (has_disk ? limits.disk_lanes * Mover::BufferBytes(models) : 0);
}

StateStore::StateStore(Context& context, std::span<std::byte> memory, bool has_disk)
    : context_(context),
      placement_(context.models, context.limits, has_disk),
      files_(context, has_disk),
      mover_(context, placement_, files_, memory.first(context.limits.host_tier_bytes),
             memory.first(MemoryBytes(context.models, context.limits, has_disk))
                 .subspan(HostTierAndCacheBytes(context.limits))),
      cache_(context, placement_.pool(),
             memory.subspan(HostTierBytes(context.limits), context.limits.prefix_cache_host_bytes)),
      calls_(context),
      models_(context.models.size()) {
  placement_.pool().SetReclaimer([this] { return cache_.entries().Reclaim(); });
}

Refusal StateStore::NoRoom(std::string_view purpose) const {
  const Limits& limits = context_.limits;
  return Refuse(Reason::kPoolFull, "no tier has room for ", purpose, ": state_pool_bytes is ",
                limits.state_pool_bytes, ", host_tier_bytes is ", limits.host_tier_bytes,
                files_.has_disk()
                    ? absl::StrCat(", and disk_tier_bytes is ", limits.disk_tier_bytes)
                    : ", and there is no state folder");
}

std::optional<Allocation> StateStore::Reserve(int model) {
  if (std::optional<Allocation> allocation = placement_.Reserve(model)) return allocation;
  const bool cache_may_be_in_the_way =
      cache_.entries().in_use() && placement_.PinnableBytes() >= context_.models[model].slot_bytes;
  return cache_may_be_in_the_way ? std::optional(Allocation{.model = model}) : std::nullopt;
}

void StateStore::Add(Session& session, Allocation allocation) {
  State& state = session.state;
  const Allocation& room = state.allocation_ = std::move(allocation);
  if (state.awaits_cache()) return context_.awaiting_cache.PushBack(state.lru_);
  state.lru_.Unlink();
  if (room.pinned) return mover_.Add(session, Tier::kDevice);
  mover_.Add(session, room.reservation->host_slot ? Tier::kHost : Tier::kDisk);
}

void StateStore::AddSessionless(Session& call) {
  call.state.allocation_ = {.model = call.key.model, .evictable = false};
}

void StateStore::AddSaved(Session& session, int64_t reusable_pages) {
  Add(session, placement_.ReserveOnDisk(session.key.model, context_.PagesOf(session)));
  SessionFiles::Adopt(session, reusable_pages);
  context_.MarkDirty(session);
}

bool StateStore::Acquire(Session& session, std::optional<Demand> demand, bool may_evict) {
  State& state = session.state;
  if (!state.blocked()) mover_.StartRequestedSave(session);
  const bool for_work = demand.has_value();
  // A save rewrites the whole file, so a session on the disk is restored even if only its record
  // has changed.
  if (!for_work && state.file_.save_requested && state.tier() == Tier::kDisk) {
    demand = {.tokens = static_cast<int64_t>(Number(session.position))};
  }
  if (!demand || state.blocked()) state.waiting_.Unlink();
  if (state.blocked()) return false;

  const bool has_room = demand && Request(session, *demand);
  if (state.blocked()) return false;
  UpdateLists(session, /*idle=*/demand ? !has_room : session.queue.empty());
  if (!for_work || !has_room) return false;
  // A prefill is never preempted, since it would lose its progress. Nor is a fork, which would lose
  // its child's room.
  return !(may_evict && !demand->prefill && demand->child == nullptr && Preempt(session));
}

bool StateStore::AcquireAhead(Session& session, int64_t tokens) {
  State& state = session.state;
  if (state.file_.save_requested || state.phase() == State::Phase::kSaveReady ||
      !std::ranges::all_of(models_, &SessionList::empty, &Model::waiting)) {
    return false;
  }
  if (session.is_sessionless() && !SessionlessBudget::HasPromise(session, tokens)) return false;
  state.demand_ = {.tokens = tokens};
  return Placement::Has(state.allocation_, NeedOf(session, state.demand_)) || !TryAcquire(session);
}

bool StateStore::Request(Session& session, const Demand& demand) {
  State& state = session.state;
  if (Placement::Has(state.allocation_, NeedOf(session, demand)) &&
      (demand.child == nullptr || demand.child->state.allocation_.slot != kNoSlot)) {
    state.waiting_.Unlink();
    return true;
  }
  state.demand_ = demand;
  if (state.waiting_.linked()) return false;
  if (session.is_sessionless() && !calls_.Request(session, demand)) return false;

  state.waiting_since_ = context_.now;
  cache_.Begin(session);
  if (WaitForLeader(session)) return false;
  Model& model = models_[session.key.model];
  if (demand.prefill &&
      (FreePrefillSlots(session.key.model) == 0 || !model.waiting_to_prefill.empty())) {
    model.waiting_to_prefill.PushBack(state.waiting_);
  } else if (!model.waiting.empty() || TryAcquire(session)) {
    model.waiting.PushBack(state.waiting_);
  }
  return !state.waiting_.linked();
}

bool StateStore::WaitForLeader(Session& session) {
  SessionList* followers = cache_.FindLeader(session);
  if (followers != nullptr) followers->PushBack(session.state.waiting_);
  return followers != nullptr;
}

Placement::Need StateStore::NeedOf(const Session& session, const Demand& demand) const {
  Placement::Need need{.scratch = demand.prefill};
  if (context_.ModelOf(session).page_bytes == 0) return need;
  need.pages = std::max(PagesFor(demand.tokens), context_.PagesOf(session));
  if (demand.prefill && demand.rewind > 0) {
    need.first_copied = SealedPages(static_cast<int64_t>(session.position), demand.rewind);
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
  std::optional<Shortage> shortage;
  if (child != nullptr) {
    shortage = placement_.AcquireForFork(state.allocation_, need, child->state.allocation_,
                                         context_.PageCountsOf(session).sealed);
  } else if (demand.prefill && session.blank) {
    shortage = AcquireWithHit(session, need);
  } else {
    shortage = placement_.Acquire(state.allocation_, need);
  }
  if (shortage) return shortage;
  if (session.is_sessionless()) calls_.NotePages(session);

  for (Session* placed : {&session, child}) {
    if (placed == nullptr) continue;
    if (placed->state.tier() == Tier::kDevice) {
      placement_.TrimReservation(placed->state.allocation_);
    } else {
      mover_.Restore(*placed, state.waiting_since_);
    }
    UpdateLists(*placed, /*idle=*/false);
  }
  return std::nullopt;
}

std::optional<StateStore::Shortage> StateStore::AcquireWithHit(Session& session,
                                                               const Placement::Need& need) {
  Allocation& allocation = session.state.allocation_;
  std::optional<Shortage> shortage =
      placement_.AcquireSharing(allocation, need, cache_.TakeHit(session));
  // The memory that the hit itself occupies may be all that is lacking.
  if (shortage && cache_.DropHit(session)) shortage = placement_.Acquire(allocation, need);
  if (!shortage) cache_.Start(session);
  return shortage;
}

void StateStore::UpdateLists(Session& session, bool idle) {
  State& state = session.state;
  Model& model = models_[session.key.model];
  const bool on_device = state.tier() == Tier::kDevice && state.allocation_.slot != kNoSlot;
  if (on_device && !state.allocation_.pinned) {
    model.unpinned.PushBack(state.unpinned_);
  } else {
    state.unpinned_.Unlink();
  }

  SessionList* list = nullptr;
  if (state.allocation_.slot != kNoSlot) {
    list = !idle ? &busy_ : session.is_sessionless() ? nullptr : &model.idle;
  } else if (state.tier() == Tier::kHost && session.queue.empty()) {
    list = &idle_on_host_;
  }
  if (list == nullptr) return state.lru_.Unlink();
  if (!state.lru_.in(*list)) state.idle_since_ = context_.now;
  list->PushBack(state.lru_);
}

void StateStore::Commit(Session& session, int64_t tokens, int64_t rewind) {
  Allocation& allocation = session.state.allocation_;
  if (allocation.scratch != kNoSlot) Placement::SwapInPrefill(allocation);
  Mover::NoteCommit(session, tokens, rewind);
  files_.MarkChanged(session);
}

void StateStore::Release(Session& session) {
  State& state = session.state;
  state.waiting_.Unlink();
  cache_.End(session);
  placement_.Trim(state.allocation_, state.tier(), context_.PagesOf(session));
}

void StateStore::OnEnded(Session& session, bool keep_file) {
  session.is_sessionless() ? calls_.Remove(session) : files_.OnEnded(session, keep_file);
  State& state = session.state;
  state.waiting_.Unlink();
  state.unpinned_.Unlink();
  // Its room is about to be freed, which those that wait for room can count on.
  busy_.PushBack(state.lru_);
}

bool StateStore::Free(Session& session) {
  Allocation& allocation = session.state.allocation_;
  if (allocation.has_room() && !mover_.Remove(session)) return false;
  placement_.Free(allocation);
  if (!session.is_sessionless()) files_.OnDestroyed(session);
  return true;
}

void StateStore::Advance() {
  if (!context_.failure) {
    for (int model = 0; model < std::ssize(models_); ++model) {
      ServeWaiting(model);
      RefillSpareSlots(model);
    }
    if (context_.dirty.empty()) ServeSessionless();
    TrimHostTier();
    cache_.entries().Trim();
  }
  mover_.UseDiskLanes();
}

void StateStore::ServeWaiting(int index) {
  Model& model = models_[index];
  for (int64_t free = FreePrefillSlots(index); free > 0 && !model.waiting_to_prefill.empty();
       --free) {
    model.waiting.PushBack(model.waiting_to_prefill.front()->state.waiting_);
  }

  model.shortage.reset();
  while (Session* session = model.waiting.front()) {
    State& state = session->state;
    if (state.demand_.prefill && FreePrefillSlots(index) == 0) {
      model.waiting_to_prefill.PushBack(state.waiting_);
      continue;
    }
    if (WaitForLeader(*session)) continue;
    const std::optional<Shortage> shortage = TryAcquire(*session);
    if (!shortage) {
      state.waiting_.Unlink();
      context_.MarkDirty(*session);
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

// The oldest call has no older one to wait for, so it goes ahead even if the pool cannot cover its
// promise.
void StateStore::ServeSessionless() {
  while (Session* call = calls_.Next()) {
    Allocation& allocation = call->state.allocation_;
    const auto evict = [&] {
      return EvictFor(*call, {.of_slots = false}, /*may_use_disk=*/!mover_.disk_failing());
    };
    if (calls_.BytesNeeded(*call) > placement_.PinnableBytes()) {
      if (evict()) continue;
      if (!calls_.IsOldest(*call)) return;
    }
    if (!allocation.pinned) {
      if (!placement_.Pin(allocation)) {
        if (EvictionsCover(call->key.model, {.of_slots = false, .bytes = 1})) return;
        if (evict()) continue;
        if (!calls_.IsOldest(*call) || MayYetFreePages(*call)) return;
        return RefuseWaiting(*call, Failure::Scope::kFrontWork, NoRoom("a call without a session"));
      }
      mover_.Add(*call, Tier::kDevice);
    }
    calls_.Promise(*call);
    context_.MarkDirty(*call);
  }
}

void StateStore::RefuseWaiting(Session& session, Failure::Scope scope, Refusal refusal) {
  session.state.waiting_.Unlink();
  files_.PostponeSave(session);
  failures_.push_back({&session, scope, std::move(refusal)});
  context_.MarkDirty(session);
}

// Work that needs a failed job is refused, rather than left to wait for a disk that may never
// recover.
void StateStore::FinishDiskJob(const SessionKey& key, const absl::Status& status) {
  Session* session = mover_.FindDiskJob(key);
  if (session == nullptr) return files_.FinishRemoval(key, status);
  const State::Phase phase = session->state.phase();
  const bool was_making_room =
      phase == State::Phase::kEvicting && session->state.tier() == Tier::kDevice;
  mover_.FinishDiskJob(*session, status);
  if (status.ok() || !session->live) return;

  files_.PostponeSave(*session);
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
  cache_.entries().CancelOffload();
  for (Model& model : models_) {
    model.shortage.reset();
    while (Session* session = model.waiting.PopFront()) context_.MarkDirty(*session);
  }
}

bool StateStore::idle() const {
  return mover_.idle() && files_.idle() && !cache_.entries().in_use() &&
         std::ranges::all_of(models_, [](const Model& model) { return model.waiting.empty(); });
}

void StateStore::Count(SchedulerStats& stats) const {
  mover_.Count(stats);
  placement_.Count(stats);
  cache_.entries().Count(stats);
  stats.unsaved_sessions = files_.unsaved_sessions();
  stats.oldest_unsaved_change = files_.oldest_unsaved_change();
}

}  // namespace rondo
