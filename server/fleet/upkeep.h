#pragma once

#include <atomic>
#include <stop_token>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "server/fleet/directory.h"
#include "server/fleet/replica.h"

namespace rondo {

// The thread that does what no request asks for: it keeps its replica in the directory, clears up
// after dead replicas, and takes in the sessions that are left on the shelves. Every replica has
// one, and none is special.
class Upkeep {
 public:
  explicit Upkeep(const Replica& replica);

  // Whether the replica has ever reached the directory.
  bool has_joined() const { return has_joined_; }

 private:
  void Run(const std::stop_token& stop);
  void ExitIfBuried() const;
  absl::Status Join(FleetDirectory::Era& era);
  absl::Status Complete() const;
  absl::Status Tidy(const FleetDirectory::Era& era) const;
  absl::Status ClearShelves() const;

  const Replica& replica_;
  std::atomic<bool> has_joined_ = false;
  std::jthread thread_;
};

}  // namespace rondo
