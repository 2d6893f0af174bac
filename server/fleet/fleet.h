// One replica's part in a fleet. docs/fleet.md says how it works, and why that is safe.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/base/task_pool.h"
#include "server/config/config.h"
#include "server/core/fleet_job.h"
#include "server/engine/engine.h"
#include "server/fleet/claim_table.h"
#include "server/fleet/directory.h"
#include "server/fleet/maintenance.h"
#include "server/fleet/peers.h"
#include "server/fleet/replica.h"
#include "server/fleet/valkey.h"
#include "server/fleet/volume.h"
#include "server/metrics/metrics.h"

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

  // Starts to join the fleet, in the background. The engine may have fleet jobs from here on.
  void Join() { maintenance_.emplace(replica_); }

  // Until it is true, every request for a session would be refused.
  bool has_joined() const { return maintenance_ && maintenance_->has_joined(); }

  // Never waits. The job's end is posted to the engine.
  void Start(FleetJob job);

 private:
  Fleet(const FleetFlags& flags, std::string password, std::string secret, const Config& config,
        Volume& volume, Engine& engine, Metrics& metrics);

  absl::StatusOr<Claimed> Claim(const SessionKey& key);
  // Succeeds once the owner has given the file up, or can never touch it again.
  absl::Status AwaitRelease(const FleetDirectory::Owner& owner, const std::string& file);
  absl::StatusOr<Claimed> Take(const std::string& file, const FleetDirectory::SwapResult& swapped);
  absl::Status Leave(const FleetJob& job);
  void StartResize(FleetJob job);
  // Returns whether the quota allows it.
  bool Resize(const FleetJob& job, FleetDirectory::Entry entry);

  const Config& config_;
  const Metrics::FleetSeries metrics_;
  Valkey valkey_;
  FleetDirectory directory_;
  ClaimTable claims_;
  Peers peers_;
  const Replica replica_;
  // Claims and releases have separate pools, since a claim waits for a peer's release.
  TaskPool claim_pool_;
  TaskPool release_pool_;
  TaskPool resize_pool_;  // One thread, so that resizes reach Valkey in order.
  std::optional<Maintenance> maintenance_;
};

}  // namespace rondo
