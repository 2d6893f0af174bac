#include "server/core/state/device_pool.h"

#include <iterator>

namespace rondo {

DevicePool::DevicePool(std::span<const ModelPlan> models, int64_t capacity)
    : models_(models), ranges_(capacity, kSlotAlignment), slots_(models.size()) {
  for (int model = 0; model < std::ssize(models); ++model) {
    for (int64_t count = 0; count < models[model].spare_slots(); ++count) AddFreeSlot(model);
    spare_bytes_ += models[model].spare_slots() * models[model].slot_bytes;
  }
}

int64_t DevicePool::MakeFree(int64_t bytes) {
  while (free_bytes() < bytes && reclaim_()) {
  }
  return bytes - free_bytes();
}

std::optional<Slot> DevicePool::TakeSlotForCache(int model) {
  while (!AddFreeSlot(model)) {
    if (!reclaim_()) return std::nullopt;
  }
  return TakeSlot(model);
}

std::optional<Slot> DevicePool::TakeSlot(int model) {
  std::vector<Slot>& free = slots_[model].free;
  while (free.empty() && !AddFreeSlot(model)) {
    if (!reclaim_()) return std::nullopt;
  }
  const Slot slot = free.back();
  free.pop_back();
  return slot;
}

void DevicePool::FreeSlot(int model, Slot slot) {
  slots_[model].free.push_back(slot);
  ReturnSurplusSlots(model);
}

bool DevicePool::CanPinSlot(int model) {
  const int64_t bytes = models_[model].slot_bytes;
  while (slots_[model].held <= SlotsToKeep(model) && !ranges_.CanAllocate(bytes)) {
    if (unpinned_bytes() < bytes || !reclaim_()) return false;
  }
  return true;
}

void DevicePool::PinSlot(int model) {
  ++slots_[model].pinned;
  pinned_bytes_ += models_[model].slot_bytes;
  if (slots_[model].held < SlotsToKeep(model)) AddFreeSlot(model);
}

void DevicePool::UnpinSlot(int model) {
  --slots_[model].pinned;
  pinned_bytes_ -= models_[model].slot_bytes;
  ReturnSurplusSlots(model);
}

int64_t DevicePool::SlotsToKeep(int model) const {
  return slots_[model].pinned + models_[model].spare_slots();
}

bool DevicePool::AddFreeSlot(int model) {
  const std::optional<int64_t> offset = ranges_.Allocate(models_[model].slot_bytes);
  if (!offset) return false;
  slots_[model].free.push_back(Slot{*offset});
  ++slots_[model].held;
  return true;
}

void DevicePool::ReturnSurplusSlots(int model) {
  Slots& slots = slots_[model];
  for (; slots.held > SlotsToKeep(model) && !slots.free.empty(); --slots.held) {
    ranges_.Free(static_cast<int64_t>(slots.free.back()), models_[model].slot_bytes);
    slots.free.pop_back();
  }
}

std::optional<Page> DevicePool::TakePage(int model, bool pinned) {
  // Pages gather at one end, so that they do not break up the gaps that slots leave at the other.
  const int64_t bytes = models_[model].page_bytes;
  while (!ranges_.CanAllocate(bytes)) {
    if (!reclaim_()) return std::nullopt;
  }
  const Page page{*ranges_.AllocateLast(bytes)};
  SharePage(model, page, pinned);
  return page;
}

void DevicePool::SharePage(int model, Page page, bool pinned) {
  Holders& holders = pages_[page];
  if (++holders.sessions == 2) ++shared_pages_;
  if (holders.sessions == 1) {
    ++session_pages_;
    page_bytes_ += models_[model].page_bytes;
  }
  if (pinned) CountPin(model, holders, 1);
}

void DevicePool::DropPage(int model, Page page, bool pinned) {
  Holders& holders = pages_.at(page);
  if (pinned) CountPin(model, holders, -1);
  if (--holders.sessions == 1) --shared_pages_;
  if (holders.sessions > 0) return;
  --session_pages_;
  page_bytes_ -= models_[model].page_bytes;
  FreeIfUnused(model, page);
}

void DevicePool::UncachePage(int model, Page page) {
  pages_.at(page).cached = false;
  FreeIfUnused(model, page);
}

void DevicePool::FreeIfUnused(int model, Page page) {
  const auto found = pages_.find(page);
  if (found->second.sessions > 0 || found->second.cached) return;
  pages_.erase(found);
  ranges_.Free(static_cast<int64_t>(page), models_[model].page_bytes);
}

void DevicePool::SetPinned(int model, Page page, bool pinned) {
  CountPin(model, pages_.at(page), pinned ? 1 : -1);
}

void DevicePool::CountPin(int model, Holders& holders, int change) {
  const bool was_pinned = holders.pinned > 0;
  holders.pinned += change;
  if (was_pinned != (holders.pinned > 0)) pinned_bytes_ += change * models_[model].page_bytes;
}

void DevicePool::Count(SchedulerStats& stats) const {
  SchedulerStats::TierUse& use = stats.tiers[static_cast<int>(Tier::kDevice)];
  use.bytes += page_bytes_;
  use.pages += session_pages_;
  stats.shared_pages = shared_pages_;
  stats.spare_bytes = spare_bytes_;
}

}  // namespace rondo
