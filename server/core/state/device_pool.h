// The device's state pool: slots and reference-counted pages, from one budget.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/page.h"
#include "kernels/slot.h"
#include "server/backend/model_plan.h"
#include "server/base/limits.h"
#include "server/base/range_allocator.h"
#include "server/core/stats.h"

namespace rondo {

// A slot or a page is pinned if its session has no space reserved in the host tier or on the disk,
// and so cannot be evicted. Evictions can free everything else.
//
// Each model keeps ModelPlan::spare_slots() more slots than it has pinned, in use or on its free
// list. So evictions within a model can always free a slot, however fragmented the pool is.
//
// What the prefix cache holds is as good as free: the pool reclaims it before it fails for room.
class DevicePool {
 public:
  // `models` must outlive it. The capacity must hold every model's spare slots.
  DevicePool(std::span<const ModelPlan> models, int64_t capacity);

  // `reclaim` frees some of what the cache holds, or returns false.
  void SetReclaimer(std::function<bool()> reclaim) { reclaim_ = std::move(reclaim); }
  // Reclaims until so many bytes are free. Returns how many are still lacking, if positive.
  int64_t MakeFree(int64_t bytes);

  std::optional<Slot> TakeSlot(int model);
  std::optional<Slot> TakeSlotForCache(int model);  // Leaves the spare slots alone.
  void FreeSlot(int model, Slot slot);

  // A slot counts as pinned from PinSlot on, whether or not its session has taken it yet.
  bool CanPinSlot(int model);
  void PinSlot(int model);  // Requires CanPinSlot.
  void UnpinSlot(int model);

  // Each holder of a page says whether it is pinned. A page is pinned if any holder is, and is
  // freed with its last holder.
  std::optional<Page> TakePage(int model, bool pinned);
  void SharePage(int model, Page page, bool pinned);
  void DropPage(int model, Page page, bool pinned);
  bool IsShared(Page page) const { return pages_.at(page).sessions > 1; }  // Among sessions.
  // Switches one holder from unpinned to pinned, or back.
  void SetPinned(int model, Page page, bool pinned);

  // These add and drop the prefix cache's reference to a page that a session allocated.
  void CachePage(Page page) { pages_.at(page).cached = true; }
  void UncachePage(int model, Page page);

  int64_t free_bytes() const { return ranges_.unused(); }
  // What is neither pinned nor spare.
  int64_t unpinned_bytes() const { return ranges_.capacity() - spare_bytes_ - pinned_bytes_; }

  // Adds the sessions' pages and the spare slots.
  void Count(SchedulerStats& stats) const;

 private:
  struct Slots {
    std::vector<Slot> free;
    int64_t held = 0;  // In use or free.
    int64_t pinned = 0;
  };

  struct Holders {
    int32_t sessions = 0;
    int32_t pinned = 0;
    bool cached = false;
  };

  int64_t SlotsToKeep(int model) const;
  bool AddFreeSlot(int model);
  void ReturnSurplusSlots(int model);
  void FreeIfUnused(int model, Page page);
  void CountPin(int model, Holders& holders, int change);

  const std::span<const ModelPlan> models_;
  RangeAllocator ranges_;
  std::function<bool()> reclaim_ = [] { return false; };
  std::vector<Slots> slots_;  // By model.
  absl::flat_hash_map<Page, Holders> pages_;
  int64_t spare_bytes_ = 0;
  int64_t pinned_bytes_ = 0;
  int64_t session_pages_ = 0;  // These three count only pages that a session holds.
  int64_t page_bytes_ = 0;
  int64_t shared_pages_ = 0;
};

}  // namespace rondo
