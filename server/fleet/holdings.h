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

// The claims that this replica has, by file: what it answers its peers by, and what it publishes.
// A claim is here from before the directory has it until its file has left the folder. Thread-safe.
class Holdings {
 public:
  struct Holding {
    SessionKey key;
    FleetDirectory::Entry entry;
    std::optional<Shelf> taken_from;
    bool vacating = false;  // The directory may already have given it to another.
  };

  explicit Holdings(size_t max_histories) : max_histories_(max_histories) {}

  // FleetDirectory::Swap. The claim stays only if that is known to have won.
  absl::StatusOr<std::optional<FleetDirectory::Won>> Swap(FleetDirectory& directory,
                                                          const std::string& expected,
                                                          const SessionKey& key,
                                                          const FleetDirectory::Entry& entry);

  std::optional<Holding> Find(const std::string& file) const;
  void Update(const Holding& holding);
  // Sets a claim's state_bytes, and returns whether that changed it.
  bool Resize(const std::string& file, int64_t state_bytes);
  void Remove(const std::string& file);

  // Calls `urge` now and then, for up to a second. Returns whether the claim is over.
  bool AwaitEnd(const std::string& file, const std::string& ticket,
                const std::function<void(const SessionKey&)>& urge) const;

  // Every claim that was won before the call, and then the latest histories.
  std::vector<FleetDirectory::Entry> Snapshot();

 private:
  const size_t max_histories_;
  std::shared_mutex swaps_;  // Shared by those whose outcome is not yet known.
  mutable std::mutex mutex_;
  mutable std::condition_variable removed_;
  absl::flat_hash_map<std::string, Holding> holdings_;
  std::deque<FleetDirectory::Entry> histories_;  // The latest first.
};

}  // namespace rondo
