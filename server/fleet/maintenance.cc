#include "server/fleet/maintenance.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "spdlog/spdlog.h"

namespace rondo {
namespace {

constexpr absl::Duration kPause = absl::Milliseconds(500);

// An unowned session is left alone this long, since its client's next request will bring it to the
// right replica.
constexpr absl::Duration kAdoptAfter = absl::Seconds(5);
constexpr absl::Duration kKeepLostFor = absl::Hours(7 * 24);
constexpr size_t kFilesPerRound = 64;

}  // namespace

absl::StatusOr<bool> Replica::RemoveIfDead(const std::string& other) const {
  int lost = 0;
  const auto answers = [&](const std::string& address) { return peers.Answers(other, address); };
  absl::StatusOr<bool> gone = CountVolumeError(volume.RemoveIfDead(other, answers, lost));
  if (lost > 0) {
    metrics.lost_sessions->Increment(lost);
    spdlog::error("replica {} has died, and lost {} sessions that were never saved", other, lost);
  }
  return gone;
}

Maintenance::Maintenance(const Replica& replica)
    : replica_(replica), thread_("rondo-fleet", [this] { return RunRound(); }) {}

absl::Duration Maintenance::RunRound() {
  ExitIfRemoved();
  FleetDirectory::Era era;
  absl::Status status = Join(era);
  replica_.metrics.directory_ready->Set(status.ok() ? 1 : 0);
  if (status.ok()) status = CleanUp(era);

  if (status.ok() && !logged_.ok()) spdlog::info("the fleet's directory is ready");
  if (!status.ok() && status != logged_) spdlog::warn("{}", status.message());
  logged_ = status;
  return status.ok() ? kPause : kPause / 4;
}

// A network file system takes away the locks of a host that it has not heard from.
void Maintenance::ExitIfRemoved() const {
  const auto address =
      replica_.CountVolumeError(replica_.volume.AddressOf(replica_.volume.replica()));
  if (!address.ok() || address->has_value()) return;
  spdlog::critical("this replica has lost its folder's lock, and its peers have its sessions");
  spdlog::default_logger()->flush();
  std::_Exit(EXIT_FAILURE);
}

absl::Status Maintenance::Join(FleetDirectory::Era& era) {
  FleetDirectory& directory = replica_.directory;
  ABSL_ASSIGN_OR_RETURN(era, directory.FetchEra());
  if (!era.joined) {
    ABSL_RETURN_IF_ERROR(directory.Publish(era, replica_.claims.Snapshot()));
  }
  directory.Resume(era);
  absl::Status status = era.complete ? absl::OkStatus() : Complete();
  has_joined_ = true;
  return status;
}

// Marks the era complete if every replica on the volume has published or is dead. One that
// registers after this listing has no claims yet.
absl::Status Maintenance::Complete() const {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> replicas,
                        replica_.CountVolumeError(replica_.volume.Replicas()));
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> members, replica_.directory.Members());
  std::ranges::sort(members);
  for (const std::string& other : replicas) {
    if (std::ranges::binary_search(members, other)) continue;
    ABSL_ASSIGN_OR_RETURN(const bool gone, replica_.RemoveIfDead(other));
    if (gone) continue;
    return absl::UnavailableError(
        absl::StrCat("no session can open until replica ", other, " has told Valkey what it owns"));
  }
  return replica_.directory.MarkComplete();
}

// Each round checks one other replica, at random, so the work does not grow with the fleet.
absl::Status Maintenance::CleanUp(const FleetDirectory::Era& era) const {
  if (!era.some_member.empty() && era.some_member != replica_.volume.replica()) {
    ABSL_ASSIGN_OR_RETURN(const bool gone, replica_.RemoveIfDead(era.some_member));
    if (gone) {
      ABSL_RETURN_IF_ERROR(replica_.directory.RemoveReplica(era.some_member));
    }
  }
  ABSL_RETURN_IF_ERROR(replica_.directory.Purge());
  return replica_.CountVolumeError(AdoptUnowned());
}

// Sessions need an owner in order to expire, and to count against quotas.
absl::Status Maintenance::AdoptUnowned() const {
  const Volume& volume = replica_.volume;
  for (const UnownedFolder unowned : {UnownedFolder::kReleased, UnownedFolder::kOrphaned}) {
    ABSL_ASSIGN_OR_RETURN(const auto paths, volume.Sample(unowned, kAdoptAfter, kFilesPerRound));
    for (const std::filesystem::path& path : paths) {
      // It may have just been taken, or be of a model that only other replicas serve.
      absl::StatusOr<FolderContents::Found> found = replica_.engine.disk()->Inspect(path);
      if (!found.ok()) continue;
      replica_.engine.Post(
          [key = std::move(found->file.key)](Scheduler& scheduler, absl::Time now) {
            scheduler.WhenOwned(key, [](const std::optional<Refusal>&, absl::Time) {}, now);
          });
    }
  }
  ABSL_ASSIGN_OR_RETURN(const auto lost,
                        volume.Sample(UnownedFolder::kLost, kKeepLostFor, kFilesPerRound));
  for (const std::filesystem::path& path : lost) {
    std::error_code left_for_next_round;
    std::filesystem::remove(path, left_for_next_round);
  }
  return absl::OkStatus();
}

}  // namespace rondo
