// One replica's part in a fleet. docs/fleet.md says how it works, and why that is safe.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/config/config.h"
#include "server/core/fleet_job.h"
#include "server/engine/engine.h"
#include "server/fleet/directory.h"
#include "server/fleet/holdings.h"
#include "server/fleet/peers.h"
#include "server/fleet/replica.h"
#include "server/fleet/upkeep.h"
#include "server/fleet/valkey.h"
#include "server/fleet/volume.h"
#include "server/metrics/metrics.h"
#include "server/rpc/task_pool.h"

namespace rondo {

struct FleetFlags {
  std::string valkey;  // Empty for a lone server.
  std::filesystem::path valkey_password_file;
  std::string peer_listen;
  std::string peer_host;
  std::filesystem::path peer_secret;
};

// Runs the scheduler's fleet jobs, and answers the replica's peers, on threads of its own.
class Fleet {
 public:
  // The engine's disk must be the volume's folder. All but the flags must outlive the fleet. An
  // error names the flag's file or address.
  static absl::StatusOr<std::unique_ptr<Fleet>> Make(const FleetFlags& flags, const Config& config,
                                                     Volume& volume, Engine& engine,
                                                     Metrics& metrics);

  // Drains the engine first, which releases every session.
  ~Fleet();

  // Sets about joining the fleet. The engine may have jobs for it from here on.
  void Join() { upkeep_.emplace(replica_); }

  // Until it is true, every request for a session would be refused.
  bool has_joined() const { return upkeep_ && upkeep_->has_joined(); }

  // Never waits. The job's end is posted to the engine.
  void Start(FleetJob job);

  // Tells the directory, soon, what one of this replica's sessions now counts against its quota.
  void CountState(const SessionKey& key, Position position);

 private:
  Fleet(const FleetFlags& flags, std::string password, std::string secret, const Config& config,
        Volume& volume, Engine& engine, Metrics& metrics);

  absl::StatusOr<Claimed> Claim(const SessionKey& key);
  // Succeeds once the owner has given the file up, or can never touch it again.
  absl::Status Displace(const FleetDirectory::Owner& owner, const std::string& file);
  absl::StatusOr<Claimed> Take(const std::string& file, const FleetDirectory::Won& won);
  absl::Status Leave(const FleetJob& job);

  const Config& config_;
  const Metrics::FleetSeries metrics_;
  Valkey valkey_;
  FleetDirectory directory_;
  Holdings holdings_;
  Peers peers_;
  const Replica replica_;
  // Two pools, since a claim waits for a peer's release.
  TaskPool claims_;
  TaskPool leavings_;
  TaskPool counts_;  // One thread, so that no count overtakes a later one.
  std::optional<Upkeep> upkeep_;
};

}  // namespace rondo
