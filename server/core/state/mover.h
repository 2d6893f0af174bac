#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/backend/backend.h"
#include "server/core/batching/batcher.h"
#include "server/core/context.h"
#include "server/core/sessions/session.h"
#include "server/core/state/archive.h"
#include "server/core/state/placement.h"

namespace rondo {

// Runs errands: the steps that take a state up a tier, down a tier or into its file. A state's old
// place is given up only once the new one has it, so an errand that fails loses nothing.
//
//   restore  [read, into a disk lane's buffer]  import
//   evict    [export, if it is on the device]   [write, if it is bound for the disk and unsaved]
//   save     [export, if it is on the device]   write, for which only a host's state is held
//
// Tiering decides which sessions move.
class Mover {
 public:
  Mover(Context& context, Placement& placement, Batcher& batcher, Archive& archive,
        std::span<std::byte> host_tier);

  // Gives a new session its berth, and takes it back from one that has ended and is in no job.
  void Admit(Session& session, Berth berth);
  void Release(Session& session);

  // For a session whose berth has just been lent a slot. One with no state yet just takes it.
  void Restore(Session& session);
  // For a session on the device whose berth has just been given a home, or one in the host tier.
  void Evict(Session& session);
  // For a session that is not running, is not on the disk, and has a disk lane.
  void Save(Session& session);

  // Gives free disk lanes to those that wait for them.
  void UseDiskLanes();

  // An errand's part in an import or export job, and the end of that.
  StateTransfer TransferOf(const Session& session) const;
  void FinishTransfer(Session& session);
  // The end of its read or write.
  void FinishDiskJob(Session& session, const absl::Status& status);
  // Leaves the state where it was.
  void Abandon(Session& session, const absl::Status& why);

  bool idle() const { return errands_ == 0; }
  int64_t leaving_host_bytes() const { return leaving_host_bytes_; }
  void Count(Census& census) const { census.tiers = use_; }

 private:
  void Begin(Session& session, Errand errand);
  void End(Session& session);
  void Snapshot(Session& session);
  void Write(Session& session, std::byte* state);
  void FinishEviction(Session& session);
  void MoveTo(Session& session, Tier tier);
  void Report(const Session& session, Tier to, const absl::Status& status) const;
  void Charge(const Session& session, int64_t sessions);
  std::byte* HostCopy(const Session& session) const;

  Context& context_;
  Placement& placement_;
  Batcher& batcher_;
  Archive& archive_;
  const std::span<std::byte> host_tier_;
  std::array<Census::TierUse, kNumTiers> use_;
  int64_t errands_ = 0;
  int64_t leaving_host_bytes_ = 0;
};

}  // namespace rondo
