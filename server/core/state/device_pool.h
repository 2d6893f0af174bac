// The device's state pool: slots and reference-counted pages, from one budget.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/page.h"
#include "kernels/slot.h"
#include "server/core/census.h"
#include "server/core/limits.h"
#include "server/core/state/range_allocator.h"

namespace rondo {

// Also counts what is pinned: held by a session that has nowhere else to go. Whatever is not pinned
// can be freed by evictions.
//
// Each model keeps ModelPlan::spare_slots() more slots than it has pinned, in use or on its free
// list. So evictions within a model can always free a slot, however fragmented the pool is.
class DevicePool {
 public:
  // `models` must outlive it. The capacity must hold every model's spare slots.
  DevicePool(std::span<const ModelPlan> models, int64_t capacity);

  std::optional<Slot> TakeSlot(int model);
  void FreeSlot(int model, Slot slot);

  // These count a model's pinned slots, whether or not their sessions have taken them yet.
  bool CanPinSlot(int model) const;
  void PinSlot(int model);  // Requires CanPinSlot.
  void UnpinSlot(int model);

  // Each holder of a page says whether it is pinned. A page is pinned if any holder is, and is
  // freed with its last holder.
  std::optional<Page> TakePage(int model, bool pinned);
  void SharePage(int model, Page page, bool pinned);
  void DropPage(int model, Page page, bool pinned);
  void SetPinned(int model, Page page, bool pinned);  // For a holder that was the opposite.

  int64_t free_bytes() const { return capacity_ - ranges_.used(); }
  // What is neither pinned nor spare.
  int64_t unpinned_bytes() const { return capacity_ - spare_bytes_ - pinned_bytes_; }

  // Adds the pages and the spare slots.
  void Count(Census& census) const;

 private:
  struct Slots {
    std::vector<Slot> free;
    int64_t held = 0;  // In use or free.
    int64_t pinned = 0;
  };

  struct Holders {
    int32_t all = 0;
    int32_t pinned = 0;
  };

  int64_t SlotsToKeep(int model) const;
  bool AddFreeSlot(int model);
  void ReturnSurplusSlots(int model);
  void CountPin(int model, Holders& holders, int change);

  const std::span<const ModelPlan> models_;
  const int64_t capacity_;
  RangeAllocator ranges_;
  std::vector<Slots> slots_;  // By model.
  absl::flat_hash_map<Page, Holders> pages_;
  int64_t spare_bytes_ = 0;
  int64_t pinned_bytes_ = 0;
  int64_t page_bytes_ = 0;
  int64_t shared_pages_ = 0;
};

}  // namespace rondo
