// Who has which room in the three tiers.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/slot.h"
#include "server/core/limits.h"
#include "server/core/request.h"
#include "server/core/state/range_allocator.h"

namespace rondo {

// A model's parked_bytes in a tier below the device.
struct Home {
  Tier tier;
  int64_t offset = 0;  // In the host tier.
};

// A session's room: a slot or a home, and during a move both.
struct Berth {
  bool has_slot() const { return slot != kNoSlot; }

  Slot slot = kNoSlot;
  std::optional<Home> home;
  bool in_transit = false;  // The slot is one of its model's transit slots.
};

// A session comes to the device by way of one of its model's transit slots, so it never waits for
// room to be made. Once there it keeps the slot and vacates its home. The model is then short of a
// transit slot, and holds on to the home until it has one again: from free room in the pool, from
// a session that ends, or from one that it evicts to that very home.
//
// So a move needs no room that anyone else could take, whatever the sizes of the models, and
// however full or fragmented the tiers are.
class Placement {
 public:
  // `models` must outlive it. The pool must hold every model's spare and transit slots.
  Placement(std::span<const ModelPlan> models, const Limits& limits, bool has_disk);

  // Sets a model's spare slots aside for good. Call it before any session has room.
  std::vector<Slot> ReserveSpares(int model);

  // For a new session, in the highest tier that has room.
  std::optional<Berth> Place(int model);
  // For a session that is found on the disk, even beyond the budget.
  Berth PlaceOnDisk(int model);
  void Release(int model, Berth& berth);

  // The way up. Lend requires a free transit slot.
  int64_t free_transit_slots(int model) const { return std::ssize(transit_[model].slots); }
  void Lend(int model, Berth& berth);
  void FinishRestore(int model, Berth& berth);
  void CancelRestore(int model, Berth& berth);

  // Makes up for missing transit slots from the pool. Returns whether any are still missing.
  bool Refill(int model);

  // The way down: two ways to give a home to a berth that has only a slot. The first is to make
  // up for a missing transit slot, and the second to free room in the pool.
  bool AssignVacatedHome(int model, Berth& berth, bool may_use_disk);
  bool AssignNewHome(int model, Berth& berth, bool may_use_disk);
  void FinishEviction(int model, Berth& berth);
  void CancelEviction(int model, Berth& berth);

  // Trades a home in the host tier for one on the disk, if there is room.
  bool Demote(int model, Berth& berth);

  int64_t spare_bytes() const { return spare_bytes_; }
  int64_t free_host_bytes() const { return host_capacity_ - host_.used(); }
  int64_t free_disk_bytes() const { return disk_capacity_ - disk_used_; }  // May be negative.

 private:
  // There is a vacated home for each transit slot that is missing.
  struct Transit {
    bool short_of_slots() const { return !host_homes.empty() || disk_homes > 0; }

    std::vector<Slot> slots;
    std::vector<int64_t> host_homes;
    int64_t disk_homes = 0;
  };

  std::vector<Slot> SetAside(int model, int64_t count);
  bool OwesRoomToDisk(const ModelPlan& model) const;
  std::optional<Home> NewHome(int model, bool may_use_disk);
  void FreeHome(int model, Home home);
  void Vacate(int model, Berth& berth);
  void ReleaseSlot(int model, Berth& berth);
  void Repay(int model, Slot slot);

  const std::span<const ModelPlan> models_;
  const int64_t pool_capacity_;
  const int64_t host_capacity_;
  const int64_t disk_capacity_;
  RangeAllocator pool_;
  RangeAllocator host_;
  int64_t disk_used_ = 0;
  int64_t spare_bytes_ = 0;
  std::vector<Transit> transit_;
};

}  // namespace rondo
