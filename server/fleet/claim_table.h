#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/core/request.h"
#include "server/fleet/directory.h"
#include "server/fleet/volume.h"

namespace rondo {

// This replica's claims, by file. It answers peers from them, and publishes them in each new era. A
// claim is here from before the directory has it until its file has left the replica's folder.
// Thread-safe.
class ClaimTable {
 public:
  struct HeldClaim {
    SessionKey key;
    FleetDirectory::Entry entry;
    std::optional<UnownedFolder> taken_from;
    bool deleting = false;  // It is being deleted, so another replica may have the key by now.
  };

  explicit ClaimTable(size_t max_histories) : max_histories_(max_histories) {}

  // Calls FleetDirectory::CompareAndSwap, and keeps the claim only if that is known to have
  // succeeded.
  absl::StatusOr<std::optional<FleetDirectory::SwapResult>> CompareAndSwap(
      FleetDirectory& directory, const std::string& expected, const SessionKey& key,
      const FleetDirectory::Entry& entry);

  std::optional<HeldClaim> Find(const std::string& file) const;
  void Update(const HeldClaim& claim);
  // Updates the claim's state_bytes from `entry`, if this replica still holds that claim.
  void Resize(const FleetDirectory::Entry& entry);
  void Remove(const std::string& file);

  // Waits up to a second for the claim to end, and calls `request_release` repeatedly meanwhile.
  // Returns whether it has ended.
  bool AwaitEnd(const std::string& file, const std::string& ticket,
                const std::function<void(const SessionKey&)>& request_release) const;

  // Every claim that succeeded before the call, and then the latest histories.
  std::vector<FleetDirectory::Entry> Snapshot();

 private:
  const size_t max_histories_;
  std::shared_mutex swaps_;  // Each swap in flight holds it shared, and Snapshot exclusively.
  mutable std::mutex mutex_;
  mutable std::condition_variable removed_;
  absl::flat_hash_map<std::string, HeldClaim> claims_;
  std::deque<FleetDirectory::Entry> histories_;  // The latest first.
};

}  // namespace rondo
