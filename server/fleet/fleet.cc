#include "server/fleet/fleet.h"

#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "server/base/address.h"
#include "server/base/clock.h"
#include "server/base/random_id.h"
#include "server/base/small_file.h"
#include "server/fleet/codec.h"
#include "spdlog/spdlog.h"

namespace rondo {
namespace {

// Empty if there is no such flag.
absl::StatusOr<std::string> ReadSecret(const std::filesystem::path& path, size_t least_bytes) {
  if (path.empty()) return "";
  absl::StatusOr<std::string> text = ReadSmallFile(path);
  if (!text.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), ": ", text.status().message()));
  }
  absl::StripTrailingAsciiWhitespace(&*text);
  if (text->size() >= least_bytes) return text;
  return absl::InvalidArgumentError(
      absl::StrCat(path.string(), ": must have at least ", least_bytes, " bytes"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Fleet>> Fleet::Make(const FleetFlags& flags, const Config& config,
                                                   Volume& volume, Engine& engine,
                                                   Metrics& metrics) {
  std::string host(flags.peer_host.empty() ? HostOf(flags.peer_listen) : flags.peer_host);
  if (host.find(':') != std::string::npos && !host.starts_with('[')) host = "[" + host + "]";
  if (host == "0.0.0.0" || host == "[::]") {
    return absl::InvalidArgumentError(
        absl::StrCat("peers cannot call ", host, ": give this replica's address as --peer-host"));
  }
  ABSL_ASSIGN_OR_RETURN(std::string password, ReadSecret(flags.valkey_password_file, 1));
  ABSL_ASSIGN_OR_RETURN(std::string secret, ReadSecret(flags.peer_secret, 16));
  std::unique_ptr<Fleet> fleet(
      new Fleet(flags, std::move(password), std::move(secret), config, volume, engine, metrics));

  // Finds out whether this host sees the others' locks, before any session depends on that.
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> others, volume.Replicas());
  for (const std::string& other : others) {
    absl::Status status = fleet->replica_.RemoveIfDead(other).status();
    if (absl::IsFailedPrecondition(status)) return status;
  }

  const auto on_release = [&claims = fleet->claims_, &engine](const std::string& file,
                                                              const std::string& ticket) {
    return claims.AwaitEnd(file, ticket, [&](const SessionKey& key) {
      engine.Post([key](Scheduler& scheduler, absl::Time now) { scheduler.Release(key, now); });
    });
  };
  ABSL_ASSIGN_OR_RETURN(const int port, fleet->peers_.Listen(flags.peer_listen, on_release));
  const std::string address = absl::StrCat(host, ":", port);
  ABSL_RETURN_IF_ERROR(volume.Register(address));
  spdlog::info("joining the fleet as replica {}, which peers call on {}", volume.replica(),
               address);
  return fleet;
}

Fleet::Fleet(const FleetFlags& flags, std::string password, std::string secret,
             const Config& config, Volume& volume, Engine& engine, Metrics& metrics)
    : config_(config),
      metrics_(metrics.AddFleet()),
      valkey_(flags.valkey, std::move(password)),
      directory_(valkey_, volume.id(), volume.replica(), *metrics_.directory_errors),
      claims_(config.limits.max_tombstones),
      peers_(volume.replica(), std::move(secret)),
      replica_{engine, volume, directory_, claims_, peers_, metrics_},
      claim_pool_("rondo-claim", 32),
      release_pool_("rondo-release", 8),
      resize_pool_("rondo-resize", 1) {}

Fleet::~Fleet() {
  replica_.engine.Drain().IgnoreError();
  peers_.StopListening();
  // A peer may have asked since for a session whose last save failed. Its release needs the pools.
  replica_.engine.AwaitIdle();
}

void Fleet::Start(FleetJob job) {
  if (job.kind == FleetJob::Kind::kResize) return StartResize(std::move(job));
  if (job.kind != FleetJob::Kind::kClaim) {
    return release_pool_.Post([this, job = std::move(job)] {
      replica_.engine.Post(
          [key = job.key, status = Leave(job)](Scheduler& scheduler, absl::Time now) {
            scheduler.FinishLeaving(key, status, now);
          });
    });
  }
  claim_pool_.Post([this, key = std::move(job.key), start = MonotonicNow()] {
    absl::StatusOr<Claimed> claimed = Claim(key);
    if (!claimed.ok()) metrics_.unavailable_claims->Increment();
    metrics_.claim_duration->Observe(absl::ToDoubleSeconds(MonotonicNow() - start));
    replica_.engine.Post(
        [key, claimed = std::move(claimed)](Scheduler& scheduler, absl::Time now) mutable {
          scheduler.FinishClaim(key, std::move(claimed), now);
        });
  });
}

void Fleet::StartResize(FleetJob job) {
  // Found now, since by the job's turn the session may have left and come back under another claim.
  std::optional<ClaimTable::HeldClaim> claim =
      claims_.Find(replica_.engine.disk()->FileOf(job.key));
  resize_pool_.Post([this, job = std::move(job), claim = std::move(claim)] {
    const bool granted = !claim || Resize(job, claim->entry);
    if (job.grant == 0) return;
    replica_.engine.Post(
        [key = job.key, grant = job.grant, granted](Scheduler& scheduler, absl::Time now) {
          scheduler.FinishGrowth(key, grant, granted, now);
        });
  });
}

// While Valkey is down, growth is granted, and only this replica's own count limits it. The next
// resize or the next era corrects the directory.
bool Fleet::Resize(const FleetJob& job, FleetDirectory::Entry entry) {
  entry.state_bytes = job.state_bytes;
  const auto limit = job.grant != 0 ? std::optional(job.max_state_bytes) : std::nullopt;
  const bool granted = directory_.Resize(entry, limit).value_or(true);
  if (granted) claims_.Resize(entry);
  return granted;
}

// A replica swaps the ticket before it takes the file. So if the swap finds the ticket of the owner
// that has just released the file, no other replica has the file or can take it.
absl::StatusOr<Claimed> Fleet::Claim(const SessionKey& key) {
  const std::string file = replica_.engine.disk()->FileOf(key);
  for (int attempt = 0; attempt < 8; ++attempt) {
    ABSL_ASSIGN_OR_RETURN(const FleetDirectory::Owner owner, directory_.Find(file));
    ABSL_RETURN_IF_ERROR(AwaitRelease(owner, file));
    const FleetDirectory::Entry entry{.file = file,
                                      .ticket = RandomId(),
                                      .identity = key.owner,
                                      .state_bytes = StateBytes(config_.models[key.model].program)};
    ABSL_ASSIGN_OR_RETURN(const auto swapped,
                          claims_.CompareAndSwap(directory_, owner.ticket, key, entry));
    if (swapped) return replica_.CountVolumeError(Take(file, *swapped));
  }
  return absl::UnavailableError("other replicas keep taking it");
}

absl::Status Fleet::AwaitRelease(const FleetDirectory::Owner& owner, const std::string& file) {
  // The scheduler claims only what it does not hold.
  if (owner.replica.empty() || owner.replica == replica_.volume.replica()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const std::optional<std::string> address,
                        replica_.CountVolumeError(replica_.volume.AddressOf(owner.replica)));
  if (!address) return absl::OkStatus();
  absl::Status asked = peers_.Release(owner.replica, *address, file, owner.ticket);
  if (asked.ok()) return asked;
  ABSL_ASSIGN_OR_RETURN(const bool gone, replica_.RemoveIfDead(owner.replica));
  if (gone) return absl::OkStatus();
  metrics_.peer_errors->Increment();
  return asked;
}

absl::StatusOr<Claimed> Fleet::Take(const std::string& file,
                                    const FleetDirectory::SwapResult& swapped) {
  const Volume& volume = replica_.volume;
  Claimed claimed{
      .entry = {.history = DecodeHistory(swapped.history), .other_usage = swapped.other_usage}};
  ABSL_ASSIGN_OR_RETURN(const std::optional<UnownedFolder> unowned, volume.Take(file));
  if (!unowned) {
    metrics_.new_claims->Increment();
    return claimed;
  }
  ClaimTable::HeldClaim claim = claims_.Find(file).value();
  claim.taken_from = unowned;
  claims_.Update(claim);

  absl::StatusOr<FolderContents::Found> saved = absl::DataLossError("");
  if (unowned != UnownedFolder::kLost)
    saved = replica_.engine.disk()->Inspect(volume.folder() / file);
  if (absl::IsDataLoss(saved.status())) {
    if (unowned != UnownedFolder::kLost)
      spdlog::error("{} is lost: {}", file, saved.status().message());
    metrics_.lost_claims->Increment();
    claimed.entry.lost = true;
    return claimed;
  }
  ABSL_RETURN_IF_ERROR(saved.status());
  // Without this, a loss of power could undo the rename, and a stale file would be back in
  // released/.
  ABSL_RETURN_IF_ERROR(volume.Sync(*unowned));

  const bool current = unowned == UnownedFolder::kReleased;
  saved->current = current;
  claimed.session = *std::move(saved);
  const std::string replies = volume.TakeReplies(file);
  if (current) claimed.replies = DecodeReplies(replies);
  (current ? metrics_.handover_claims : metrics_.adopted_claims)->Increment();
  return claimed;
}

absl::Status Fleet::Leave(const FleetJob& job) {
  using Kind = FleetJob::Kind;
  const Volume& volume = replica_.volume;
  const std::string file = replica_.engine.disk()->FileOf(job.key);
  std::optional<ClaimTable::HeldClaim> claim = claims_.Find(file);
  if (!claim) return absl::OkStatus();  // A claim that failed before its swap succeeded.

  std::optional<UnownedFolder> unowned;
  if (job.kind == Kind::kUndoClaim) unowned = claim->taken_from;
  if (job.kind == Kind::kRelease) unowned = UnownedFolder::kReleased;
  if (job.kind == Kind::kLose) unowned = UnownedFolder::kLost;
  ABSL_RETURN_IF_ERROR(replica_.CountVolumeError(volume.Put(file, unowned)));

  if (job.kind == Kind::kRelease) {
    // The directory goes on naming this replica until the next claim, so a drain needs no Valkey.
    if (!job.replies.empty()) volume.PutReplies(file, EncodeReplies(job.replies));
    metrics_.releases->Increment();
  } else {
    if (job.kind != Kind::kUndoClaim) claim->entry.history = EncodeHistory(job.history);
    claim->deleting = true;
    claims_.Update(*claim);
    ABSL_RETURN_IF_ERROR(directory_.DeleteClaim(claim->entry));
  }
  claims_.Remove(file);
  return absl::OkStatus();
}

}  // namespace rondo
