// Reserves space for offloaded sessions: memory in the host tier, and bytes of the disk tier's
// budget.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/container/btree_set.h"
#include "server/backend/model_plan.h"
#include "server/base/limits.h"
#include "server/base/range_allocator.h"
#include "server/core/request.h"
#include "server/core/sessions/allocation.h"

namespace rondo {

class OffloadSpace {
 public:
  // `models` must outlive it.
  OffloadSpace(std::span<const ModelPlan> models, const Limits& limits, bool has_disk);

  // Makes a reservation or extends it, in the host tier if possible. A failure changes nothing.
  bool Reserve(std::optional<Reservation>& reservation, int model, int64_t pages,
               bool may_use_disk);
  // Never fails, even if the reservation exceeds the disk tier's budget.
  Reservation ReserveOnDisk(int model, int64_t pages);

  // Cuts the reservation down to `pages` pages in a single tier. That is the host tier if the
  // reservation fits there and the session's `state` is not on the disk, and otherwise the disk.
  void Shrink(Reservation& reservation, int64_t pages, Tier state);
  void Free(std::optional<Reservation>& reservation);

  // These move the whole reservation to one tier. If that tier lacks room, they return false and
  // change nothing.
  bool MoveToHost(Reservation& reservation);
  bool MoveToDisk(Reservation& reservation);

  // The device bytes that must stay unpinned so that any offloaded session can be restored: the
  // largest ModelPlan::BytesToRestore of any reservation, or of any count given to AddHeadroom.
  int64_t Headroom(const std::optional<Reservation>& except = std::nullopt) const;
  void AddHeadroom(int model, int64_t pages);
  void RemoveHeadroom(int model, int64_t pages);

  // Whether an empty tier could hold a state of so many pages.
  bool CouldHold(int model, int64_t pages) const;
  int64_t free_host_bytes() const { return host_.unused(); }
  int64_t free_disk_bytes() const { return disk_capacity_ - disk_used_; }  // May be negative.

 private:
  bool GrowOnHost(Reservation& reservation, int64_t pages);
  bool GrowOnDisk(Reservation& reservation, int64_t pages);
  void FreeHostPages(Reservation& reservation, int64_t pages_to_keep);
  void FreeHost(Reservation& reservation);
  void SetDiskBytes(Reservation& reservation, int64_t bytes);

  const std::span<const ModelPlan> models_;
  const int64_t disk_capacity_;
  RangeAllocator host_;
  int64_t disk_used_ = 0;
  absl::btree_multiset<int64_t> headroom_;  // In bytes.
};

}  // namespace rondo
