// Allocates each session's memory on the device, and its offload space in the host tier or on the
// disk, which are "below" the device.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "server/backend/model_plan.h"
#include "server/base/limits.h"
#include "server/core/request.h"
#include "server/core/sessions/allocation.h"
#include "server/core/state/device_pool.h"
#include "server/core/state/offload_space.h"
#include "server/core/stats.h"

namespace rondo {

// A session is either pinned to the device, or has a reservation below it that can hold all of its
// state. So a session that can be evicted needs no allocation to go, and no full or fragmented tier
// can stop it.
//
// Pinned sessions leave the spare slots alone, and leave as many bytes as the pages of the largest
// reservation would take. So evicting the others makes room for any session to come back.
//
// The first eviction must leave that headroom too. A state comes back with copies of the pages that
// it shared, and may need copies of its tail, so room for those is kept in advance, for as long
// as two sessions share them.
class Placement {
 public:
  // What a piece of work needs on the device, beyond a slot.
  struct Need {
    int64_t pages = 0;
    bool scratch = false;
    int64_t first_copied = 0;  // The pages from here up to `end_copied` are to be copied.
    int64_t end_copied = 0;
  };

  // Why Acquire has failed: for lack of a slot, or of about so many bytes for pages.
  struct Shortage {
    bool of_slots;
    int64_t bytes;
  };

  // `models` must outlive it.
  Placement(std::span<const ModelPlan> models, const Limits& limits, bool has_disk);

  // Reserves room for a new session, pinned to the device if possible. Nothing if no tier has room.
  std::optional<Allocation> Reserve(int model);
  // Reserves room for a session found in the state folder, even beyond the disk tier's budget.
  Allocation ReserveOnDisk(int model, int64_t pages);
  void Free(Allocation& allocation);

  // Has says whether the allocation already meets the need. Each Acquire takes all the device
  // memory that is lacking, or none. A fork's child shares its parent's first `shared_pages` pages.
  static bool Has(const Allocation& allocation, const Need& need);
  std::optional<Shortage> Acquire(Allocation& allocation, const Need& need);
  // Like Acquire, for an allocation with no pages yet. `shared` become its first pages.
  std::optional<Shortage> AcquireSharing(Allocation& allocation, const Need& need,
                                         std::span<const Page> shared);
  std::optional<Shortage> AcquireForFork(Allocation& parent, const Need& need, Allocation& child,
                                         int64_t shared_pages);

  // Puts a prefill's scratch slot and copies in place of the originals, which Trim then frees.
  static void SwapInPrefill(Allocation& allocation);
  // Frees whatever a state of `pages` pages does not need while it is in this tier. One below the
  // device keeps its slot and those pages there until Offload.
  void Trim(Allocation& allocation, Tier tier, int64_t pages);
  // Like Trim, but only for the reservation, of a state on the device whose work may be under way.
  void TrimReservation(Allocation& allocation);
  // Frees the device memory of a state that has been evicted, or whose restore has failed.
  void Offload(Allocation& allocation, Tier tier, int64_t pages);

  // For a session on the device: trades its reservation for a pin, if the pool allows.
  bool Pin(Allocation& allocation);
  bool CanPinSlot(int model) { return pool_.CanPinSlot(model); }
  int64_t PinnableBytes() const { return pool_.unpinned_bytes() - below_.Headroom(); }

  // Unpins a session on the device, and returns the tier that is to take it. `successor`, if not
  // null, is an unpinned session of the same model on the device, which may be pinned in exchange
  // for its reservation.
  std::optional<Tier> PrepareEviction(Allocation& allocation, Allocation* successor,
                                      bool may_use_disk);
  // A cheap guess at whether PrepareEviction would succeed.
  bool MayBeEvictable(const Allocation& allocation) const;
  // Moves the reservation of a session in the host tier to the disk, if that has room.
  bool MoveToDisk(Allocation& allocation) { return below_.MoveToDisk(*allocation.reservation); }

  int64_t scratch_slots(int model) const { return scratch_slots_[model]; }  // In use.
  DevicePool& pool() { return pool_; }                                      // For the prefix cache.
  const OffloadSpace& below() const { return below_; }
  void Count(SchedulerStats& stats) const { pool_.Count(stats); }

 private:
  bool OwesRoomToDisk(const ModelPlan& model) const;

  std::optional<Shortage> TakeBlocks(Allocation& allocation, const Need& need);
  void AddHeadroomForShared(int model, std::span<const Page> pages);
  void DropWork(Allocation& allocation, int64_t pages_to_keep);
  void DropSlot(Allocation& allocation);
  void LeaveDevice(Allocation& allocation);

  bool Secure(Allocation& allocation);
  bool TryPin(Allocation& allocation);
  bool Unpin(Allocation& allocation, bool may_use_disk);
  bool ReserveBelow(Allocation& allocation, bool may_use_disk);
  bool Exchange(Allocation& pinned, Allocation& successor);
  void SetPagesPinned(Allocation& allocation, bool pinned);

  const std::span<const ModelPlan> models_;
  DevicePool pool_;
  OffloadSpace below_;
  std::vector<int64_t> scratch_slots_;  // By model.
  // The last page of each shared prefix for which there is headroom.
  absl::flat_hash_set<Page> last_shared_pages_;
};

}  // namespace rondo
