#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/engine/engine.h"
#include "server/fleet/claim_table.h"
#include "server/fleet/directory.h"
#include "server/fleet/peers.h"
#include "server/fleet/volume.h"
#include "server/metrics/metrics.h"

namespace rondo {

// What a Fleet shares with its Maintenance. It outlives both, and any thread may use it.
struct Replica {
  // Volume::RemoveIfDead, with its log and its metrics.
  absl::StatusOr<bool> RemoveIfDead(const std::string& other) const;

  // Counts a result of the volume's, if it is an error.
  template <typename Result>
  Result CountVolumeError(Result result) const {
    if (!result.ok()) metrics.volume_errors->Increment();
    return result;
  }

  Engine& engine;
  Volume& volume;
  FleetDirectory& directory;
  ClaimTable& claims;
  Peers& peers;
  const Metrics::FleetSeries& metrics;
};

}  // namespace rondo
