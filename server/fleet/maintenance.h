#pragma once

#include <atomic>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/base/periodic.h"
#include "server/fleet/directory.h"
#include "server/fleet/replica.h"

namespace rondo {

// A replica's background work: it keeps the replica in the directory, cleans up after dead
// replicas, and adopts sessions that have no owner. Every replica does the same, and there is no
// leader.
class Maintenance {
 public:
  explicit Maintenance(const Replica& replica);

  // Whether the replica has ever reached the directory.
  bool has_joined() const { return has_joined_; }

 private:
  // Returns the pause before the next round.
  absl::Duration RunRound();
  void ExitIfRemoved() const;
  absl::Status Join(FleetDirectory::Era& era);
  absl::Status Complete() const;
  absl::Status CleanUp(const FleetDirectory::Era& era) const;
  absl::Status AdoptUnowned() const;

  const Replica& replica_;
  std::atomic<bool> has_joined_ = false;
  absl::Status logged_ = absl::UnknownError("");  // The last round's result.
  Periodic thread_;
};

}  // namespace rondo
