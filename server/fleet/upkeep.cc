#include "server/fleet/upkeep.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <filesystem>
#include <mutex>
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

constexpr std::chrono::milliseconds kPause(500);

// Until then a session waits for its own client, who will bring it to the right replica.
constexpr absl::Duration kShelfLife = absl::Seconds(5);
constexpr absl::Duration kLostShelfLife = absl::Hours(7 * 24);
constexpr size_t kFilesARound = 64;

}  // namespace

absl::StatusOr<bool> Replica::BuryIfDead(const std::string& other) const {
  int lost = 0;
  const auto answers = [&](const std::string& address) { return peers.Answers(other, address); };
  absl::StatusOr<bool> gone = OfVolume(volume.BuryIfDead(other, answers, lost));
  if (lost > 0) {
    metrics.lost_sessions->Increment(lost);
    spdlog::error("replica {} has died, and lost {} sessions that were never saved", other, lost);
  }
  return gone;
}

Upkeep::Upkeep(const Replica& replica)
    : replica_(replica), thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void Upkeep::Run(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "rondo-upkeep");
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any stopped;
  absl::Status reported = absl::UnknownError("");
  while (!stop.stop_requested()) {
    ExitIfBuried();
    FleetDirectory::Era era;
    absl::Status status = Join(era);
    replica_.metrics.directory_ready->Set(status.ok() ? 1 : 0);
    if (status.ok()) status = Tidy(era);

    if (status.ok() && !reported.ok()) spdlog::info("the fleet's directory is ready");
    if (!status.ok() && status != reported) spdlog::warn("{}", status.message());
    reported = status;
    stopped.wait_for(lock, stop, status.ok() ? kPause : kPause / 4, [] { return false; });
  }
}

// A network file system takes away the locks of a host that it has not heard from.
void Upkeep::ExitIfBuried() const {
  const auto address = replica_.OfVolume(replica_.volume.AddressOf(replica_.volume.replica()));
  if (!address.ok() || address->has_value()) return;
  spdlog::critical("this replica has lost its folder's lock, and its peers have its sessions");
  spdlog::default_logger()->flush();
  std::_Exit(EXIT_FAILURE);
}

absl::Status Upkeep::Join(FleetDirectory::Era& era) {
  FleetDirectory& directory = replica_.directory;
  ABSL_ASSIGN_OR_RETURN(era, directory.Greet());
  if (!era.joined) {
    ABSL_RETURN_IF_ERROR(directory.Publish(era, replica_.holdings.Snapshot()));
  }
  directory.Resume(era);
  absl::Status status = era.complete ? absl::OkStatus() : Complete();
  has_joined_ = true;
  return status;
}

// The volume says who must have published. A replica that registers after this look holds nothing.
absl::Status Upkeep::Complete() const {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> replicas,
                        replica_.OfVolume(replica_.volume.Replicas()));
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> members, replica_.directory.Members());
  std::ranges::sort(members);
  for (const std::string& other : replicas) {
    if (std::ranges::binary_search(members, other)) continue;
    ABSL_ASSIGN_OR_RETURN(const bool gone, replica_.BuryIfDead(other));
    if (gone) continue;
    return absl::UnavailableError(
        absl::StrCat("no session can open until replica ", other, " has told Valkey what it owns"));
  }
  return replica_.directory.MarkComplete();
}

// Each replica looks at one other in a round, so the fleet's size does not add to its work.
absl::Status Upkeep::Tidy(const FleetDirectory::Era& era) const {
  if (!era.some_member.empty() && era.some_member != replica_.volume.replica()) {
    ABSL_ASSIGN_OR_RETURN(const bool gone, replica_.BuryIfDead(era.some_member));
    if (gone) {
      ABSL_RETURN_IF_ERROR(replica_.directory.Dismiss(era.some_member));
    }
  }
  ABSL_RETURN_IF_ERROR(replica_.directory.Purge());
  return replica_.OfVolume(ClearShelves());
}

// Only a session that has a replica can expire, or count against a quota.
absl::Status Upkeep::ClearShelves() const {
  const Volume& volume = replica_.volume;
  for (const Shelf shelf : {Shelf::kReleased, Shelf::kOrphaned}) {
    ABSL_ASSIGN_OR_RETURN(const auto paths, volume.Sample(shelf, kShelfLife, kFilesARound));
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
  ABSL_ASSIGN_OR_RETURN(const auto lost, volume.Sample(Shelf::kLost, kLostShelfLife, kFilesARound));
  for (const std::filesystem::path& path : lost) {
    std::error_code left_for_next_round;
    std::filesystem::remove(path, left_for_next_round);
  }
  return absl::OkStatus();
}

}  // namespace rondo
