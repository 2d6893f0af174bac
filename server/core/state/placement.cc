#include "server/core/state/placement.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace rondo {

Placement::Placement(std::span<const ModelPlan> models, const Limits& limits, bool has_disk)
    : models_(models),
      pool_(models, limits.state_pool_bytes),
      below_(models, limits, has_disk),
      scratch_slots_(models.size()) {
  for (int model = 0; model < std::ssize(models); ++model) {
    if (below_.CouldHold(model, 0)) below_.AddHeadroom(model, 0);
  }
}

std::optional<Allocation> Placement::Reserve(int model) {
  if (OwesRoomToDisk(models_[model])) return std::nullopt;
  Allocation allocation{.model = model};
  if (TryPin(allocation) || ReserveBelow(allocation, /*may_use_disk=*/true)) return allocation;
  return std::nullopt;
}

// After a restart every session is on the disk, which may put it far over its budget. So that each
// restart does not admit more sessions, as much room as the excess is kept free in the other tiers.
bool Placement::OwesRoomToDisk(const ModelPlan& model) const {
  if (below_.free_disk_bytes() >= 0) return false;
  const int64_t places =
      pool_.unpinned_bytes() / model.slot_bytes + below_.free_host_bytes() / model.offloaded_bytes;
  return (places - 1) * model.offloaded_bytes < -below_.free_disk_bytes();
}

Allocation Placement::ReserveOnDisk(int model, int64_t pages) {
  return {.model = model, .reservation = below_.ReserveOnDisk(model, pages)};
}

void Placement::Free(Allocation& allocation) {
  LeaveDevice(allocation);
  below_.Free(allocation.reservation);
}

bool Placement::Has(const Allocation& allocation, const Need& need) {
  return allocation.slot != kNoSlot && std::ssize(allocation.pages) >= need.pages &&
         (!need.scratch || allocation.scratch != kNoSlot);
}

std::optional<Placement::Shortage> Placement::Acquire(Allocation& allocation, const Need& need) {
  if (Has(allocation, need)) return std::nullopt;
  const bool had_slot = allocation.slot != kNoSlot;
  const int64_t had_pages = std::ssize(allocation.pages);
  std::optional<Shortage> shortage = TakeBlocks(allocation, need);
  if (!shortage && !Secure(allocation)) {
    shortage = {.of_slots = false, .bytes = models_[allocation.model].page_bytes};
  }
  if (shortage) {
    DropWork(allocation, had_pages);
    if (!had_slot) DropSlot(allocation);
  }
  return shortage;
}

std::optional<Placement::Shortage> Placement::AcquireForFork(Allocation& parent, const Need& need,
                                                             Allocation& child,
                                                             int64_t shared_pages) {
  const bool parent_had_slot = parent.slot != kNoSlot;
  if (auto shortage = Acquire(parent, need)) return shortage;
  const std::optional<Shortage> shortage =
      AcquireSharing(child, need, std::span(parent.pages).first(shared_pages));
  if (shortage && !parent_had_slot) LeaveDevice(parent);
  return shortage;
}

std::optional<Placement::Shortage> Placement::AcquireSharing(Allocation& allocation,
                                                             const Need& need,
                                                             std::span<const Page> shared) {
  const int model = allocation.model;
  allocation.pages.assign(shared.begin(), shared.end());
  for (const Page page : shared) pool_.SharePage(model, page, allocation.pinned);

  const std::optional<Shortage> shortage = Acquire(allocation, need);
  if (shortage) {
    DropWork(allocation, 0);
  } else if (allocation.evictable) {
    AddHeadroomForShared(model, shared);
  }
  return shortage;
}

// A page that a session shares only with the cache needs none, since its eviction frees that room.
void Placement::AddHeadroomForShared(int model, std::span<const Page> pages) {
  while (!pages.empty() && !pool_.IsShared(pages.back())) pages = pages.first(pages.size() - 1);
  const int64_t count = std::ssize(pages);
  if (count > 0 && below_.CouldHold(model, count) &&
      models_[model].BytesToRestore(count) <= pool_.unpinned_bytes() &&
      last_shared_pages_.insert(pages.back()).second) {
    below_.AddHeadroom(model, count);
  }
}

std::optional<Placement::Shortage> Placement::TakeBlocks(Allocation& allocation, const Need& need) {
  const int model = allocation.model;
  const auto fill = [&](Slot& slot) {
    if (slot == kNoSlot) slot = pool_.TakeSlot(model).value_or(kNoSlot);
    return slot != kNoSlot;
  };
  if (!fill(allocation.slot) || (need.scratch && !fill(allocation.scratch))) {
    return Shortage{.of_slots = true, .bytes = models_[model].slot_bytes};
  }
  if (need.scratch) ++scratch_slots_[model];

  std::vector<Page>& pages = allocation.pages;
  const int64_t page_bytes = models_[model].page_bytes;
  const int64_t new_pages = need.pages - std::ssize(pages) + need.end_copied - need.first_copied;
  const int64_t excess = pool_.MakeFree(new_pages * page_bytes);
  const Shortage shortage{.of_slots = false, .bytes = std::max(excess, page_bytes)};
  if (excess > 0) return shortage;

  while (std::ssize(pages) < need.pages) {
    const std::optional<Page> page = pool_.TakePage(model, allocation.pinned);
    if (!page) return shortage;
    pages.push_back(*page);
  }
  if (need.first_copied < need.end_copied) allocation.pages_with_copies = pages;
  for (int64_t index = need.first_copied; index < need.end_copied; ++index) {
    const std::optional<Page> copy = pool_.TakePage(model, allocation.pinned);
    if (!copy) return shortage;
    allocation.copies.push_back({.from = pages[index], .to = *copy});
    allocation.pages_with_copies[index] = *copy;
  }
  return std::nullopt;
}

// Restores the class's two rules, after a session has taken more pages.
bool Placement::Secure(Allocation& allocation) {
  if (allocation.pages.empty()) return true;
  if (!allocation.pinned)
    return ReserveBelow(allocation, /*may_use_disk=*/true) || TryPin(allocation);
  return pool_.unpinned_bytes() >= below_.Headroom() || Unpin(allocation, /*may_use_disk=*/true);
}

void Placement::SwapInPrefill(Allocation& allocation) {
  std::swap(allocation.slot, allocation.scratch);
  if (allocation.copies.empty()) return;
  std::swap(allocation.pages, allocation.pages_with_copies);
  for (PageCopy& copy : allocation.copies) std::swap(copy.from, copy.to);
}

void Placement::Trim(Allocation& allocation, Tier tier, int64_t pages) {
  DropWork(allocation, pages);
  if (tier == Tier::kDevice) return TrimReservation(allocation);
  below_.Shrink(*allocation.reservation, pages, tier);
}

void Placement::TrimReservation(Allocation& allocation) {
  if (allocation.pinned || !allocation.reservation) return below_.Free(allocation.reservation);
  below_.Shrink(*allocation.reservation, std::ssize(allocation.pages), Tier::kDevice);
}

void Placement::Offload(Allocation& allocation, Tier tier, int64_t pages) {
  LeaveDevice(allocation);
  below_.Shrink(*allocation.reservation, pages, tier);
}

void Placement::DropWork(Allocation& allocation, int64_t pages_to_keep) {
  const int model = allocation.model;
  if (allocation.scratch != kNoSlot) {
    pool_.FreeSlot(model, std::exchange(allocation.scratch, kNoSlot));
    --scratch_slots_[model];
  }
  for (const PageCopy& copy : allocation.copies) pool_.DropPage(model, copy.to, allocation.pinned);
  allocation.copies.clear();
  allocation.pages_with_copies.clear();
  for (; std::ssize(allocation.pages) > pages_to_keep; allocation.pages.pop_back()) {
    const Page page = allocation.pages.back();
    pool_.DropPage(model, page, allocation.pinned);
    if (last_shared_pages_.contains(page) && !pool_.IsShared(page)) {
      last_shared_pages_.erase(page);
      below_.RemoveHeadroom(model, std::ssize(allocation.pages));
    }
  }
}

void Placement::DropSlot(Allocation& allocation) {
  if (allocation.slot == kNoSlot) return;
  pool_.FreeSlot(allocation.model, std::exchange(allocation.slot, kNoSlot));
}

void Placement::LeaveDevice(Allocation& allocation) {
  DropWork(allocation, 0);
  allocation.pages.shrink_to_fit();
  DropSlot(allocation);
  if (std::exchange(allocation.pinned, false)) pool_.UnpinSlot(allocation.model);
}

bool Placement::Pin(Allocation& allocation) {
  if (!TryPin(allocation)) return false;
  below_.Free(allocation.reservation);
  return true;
}

// Counts shared pages as if no other holder were pinned, so that a refusal takes constant time.
bool Placement::TryPin(Allocation& allocation) {
  const ModelPlan& model = models_[allocation.model];
  const int64_t pages = std::ssize(allocation.pages) + std::ssize(allocation.copies);
  if (pool_.unpinned_bytes() - model.slot_bytes - pages * model.page_bytes <
          below_.Headroom(/*except=*/allocation.reservation) ||
      !pool_.CanPinSlot(allocation.model)) {
    return false;
  }
  SetPagesPinned(allocation, true);
  pool_.PinSlot(allocation.model);
  return true;
}

bool Placement::Unpin(Allocation& allocation, bool may_use_disk) {
  if (!MayBeEvictable(allocation)) return false;
  SetPagesPinned(allocation, false);
  if (!ReserveBelow(allocation, may_use_disk)) {
    SetPagesPinned(allocation, true);
    return false;
  }
  pool_.UnpinSlot(allocation.model);
  return true;
}

// Makes or extends the reservation, unless the session could not then come back.
bool Placement::ReserveBelow(Allocation& allocation, bool may_use_disk) {
  const int64_t pages = std::ssize(allocation.pages);
  if (allocation.reservation && allocation.reservation->pages >= pages) return true;
  return models_[allocation.model].BytesToRestore(pages) <=
             std::max(pool_.unpinned_bytes(), below_.Headroom()) &&
         below_.Reserve(allocation.reservation, allocation.model, pages, may_use_disk);
}

void Placement::SetPagesPinned(Allocation& allocation, bool pinned) {
  allocation.pinned = pinned;
  for (const Page page : allocation.pages) pool_.SetPinned(allocation.model, page, pinned);
  for (const PageCopy& copy : allocation.copies) pool_.SetPinned(allocation.model, copy.to, pinned);
}

std::optional<Tier> Placement::PrepareEviction(Allocation& allocation, Allocation* successor,
                                               bool may_use_disk) {
  if (allocation.pinned) {
    const bool may_exchange =
        successor != nullptr && (may_use_disk || successor->reservation->host_slot);
    if (!(may_exchange && Exchange(allocation, *successor)) && !Unpin(allocation, may_use_disk)) {
      return std::nullopt;
    }
  }
  if (below_.MoveToHost(*allocation.reservation)) return Tier::kHost;
  return may_use_disk ? std::optional(Tier::kDisk) : std::nullopt;
}

// This is what lets the longest idle session go when every tier is full.
bool Placement::Exchange(Allocation& pinned, Allocation& successor) {
  const int64_t pages = std::ssize(pinned.pages);
  if (pages > successor.reservation->pages) return false;
  SetPagesPinned(pinned, false);
  SetPagesPinned(successor, true);
  if (pool_.unpinned_bytes() < below_.Headroom()) {
    SetPagesPinned(successor, false);
    SetPagesPinned(pinned, true);
    return false;
  }
  pinned.reservation = std::exchange(successor.reservation, std::nullopt);
  below_.Shrink(*pinned.reservation, pages, Tier::kDevice);
  return true;
}

bool Placement::MayBeEvictable(const Allocation& allocation) const {
  if (!allocation.evictable) return false;
  return !allocation.pinned ||
         models_[allocation.model].OffloadedBytes(std::ssize(allocation.pages)) <=
             std::max(below_.free_host_bytes(), below_.free_disk_bytes());
}

}  // namespace rondo
