#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "absl/container/btree_map.h"
#include "server/backend/backend.h"
#include "server/base/range_allocator.h"
#include "server/core/cache/prefix_tree.h"
#include "server/core/sessions/context.h"
#include "server/core/state/device_pool.h"

namespace rondo {

// The prefix cache's memory. An entry is the state after a prefix: a slot of its own, and pages
// that it shares with longer entries and with sessions. A page goes with the last entry that can
// use it.
//
// Entries live in the part of the device's pool that sessions are not using, and are dropped at
// once when a session needs the room. To make that rare, entries move to host memory whenever less
// than a sixteenth of the pool is free.
//
// Eviction is GreedyDual-Size. An entry's value is the tokens that it saves for each of its bytes,
// counted from the next shorter entry. Its priority is that value plus `floor_` as of its last use.
// Each eviction raises `floor_`, so even a valuable entry goes in the end if nobody uses it.
class CacheEntries {
 public:
  CacheEntries(const Context& context, PrefixTree& tree, DevicePool& pool,
               std::span<std::byte> host_memory);

  static bool Has(const Prefix& prefix, Tier tier) { return CopyOf(prefix, tier).ready; }
  static bool Has(const Prefix& prefix) {
    return Has(prefix, Tier::kDevice) || Has(prefix, Tier::kHost);
  }
  // These require an entry in that tier: for a slot the prefix's own, and for a page any that
  // includes it.
  static Slot DeviceSlot(const Prefix& prefix) { return Slot{*CopyOf(prefix, Tier::kDevice).slot}; }
  static std::optional<Page> DevicePage(const Prefix& prefix);
  std::byte* HostSlot(const Prefix& prefix) const;
  std::byte* HostPage(const Prefix& prefix) const;

  // An entry holds a page for each of its blocks, unless the model has no pages.
  int64_t PagesOf(const Prefix& prefix) const;

  // An entry is neither moved nor dropped between BeginUse and EndUse.
  void BeginUse(Prefix& prefix);
  void EndUse(Prefix& prefix);

  // A slot for a new entry on the device, unless the prefix has one or there is no room.
  std::optional<Slot> BeginWrite(Prefix& prefix);
  // Completes the entry. `room` is the allocation of the session whose prefill has reached the
  // prefix's end.
  void FinishWrite(Prefix& prefix, const Allocation& room);
  void AbortWrite(Prefix& prefix);

  // Drops the least valuable entry on the device. Returns false if there is nothing to drop.
  bool Reclaim();
  // Whether some of the device's entries cannot be dropped until a job has ended.
  bool in_use() const { return uses_ > 0; }

  // Call at the end of each event. It may queue an offload to host memory, one at a time.
  void Trim();
  bool OffloadWaits(int model) const { return waiting_offload_ && offloading_->model == model; }
  ExportJob StartOffload();
  void FinishOffload();
  bool CancelOffload();  // Returns whether one was waiting.

  void Count(SchedulerStats& stats) const;

 private:
  using Ranking = absl::btree_map<std::pair<double, uint64_t>, Prefix*>;

  static Prefix::Copy& CopyOf(Prefix& prefix, Tier tier) {
    return prefix.copies[static_cast<int>(tier)];
  }
  static const Prefix::Copy& CopyOf(const Prefix& prefix, Tier tier) {
    return prefix.copies[static_cast<int>(tier)];
  }

  double Priority(const Prefix& prefix) const;
  void Rank(Prefix& prefix);
  void Unrank(const Prefix& prefix);
  Prefix* LeastValuable(Tier tier);

  void Hold(Prefix& prefix);
  void Release(Prefix& prefix);
  bool ReserveOnHost(Prefix& prefix);
  std::optional<int64_t> AllocateOnHost(int64_t bytes);
  void Drop(Prefix& prefix, Tier tier);
  void FreeSlot(Prefix& prefix, Tier tier);
  void FreePages(Prefix& prefix, Tier tier, int64_t first_page = 0);

  const Context& context_;
  PrefixTree& tree_;
  DevicePool& pool_;
  const std::span<std::byte> host_memory_;
  RangeAllocator host_;

  std::array<Ranking, 2> unused_;  // By Tier.
  double floor_ = 0;
  uint64_t rankings_ = 0;  // Orders entries of equal priority.
  int64_t uses_ = 0;
  int64_t entries_ = 0;
  int64_t device_bytes_ = 0;

  Prefix* offloading_ = nullptr;
  std::optional<ExportJob> waiting_offload_;
};

}  // namespace rondo
