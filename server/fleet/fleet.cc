#include "server/fleet/fleet.h"

#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "server/config/small_file.h"
#include "server/engine/clock.h"
#include "server/fleet/codec.h"
#include "server/fleet/random_id.h"
#include "server/rpc/access.h"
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
    absl::Status status = fleet->replica_.BuryIfDead(other).status();
    if (absl::IsFailedPrecondition(status)) return status;
  }

  const auto on_release = [&holdings = fleet->holdings_, &engine](const std::string& file,
                                                                  const std::string& ticket) {
    return holdings.AwaitEnd(file, ticket, [&](const SessionKey& key) {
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
      holdings_(config.limits.max_tombstones),
      peers_(volume.replica(), std::move(secret)),
      replica_{engine, volume, directory_, holdings_, peers_, metrics_},
      claims_("rondo-claim", 32),
      leavings_("rondo-leave", 8),
      counts_("rondo-count", 1) {}

Fleet::~Fleet() {
  replica_.engine.Drain().IgnoreError();
  peers_.StopListening();
}

void Fleet::Start(FleetJob job) {
  if (job.kind != FleetJob::Kind::kClaim) {
    return leavings_.Post([this, job = std::move(job)] {
      replica_.engine.Post(
          [key = job.key, status = Leave(job)](Scheduler& scheduler, absl::Time now) {
            scheduler.FinishLeaving(key, status, now);
          });
    });
  }
  claims_.Post([this, key = std::move(job.key), start = MonotonicNow()] {
    absl::StatusOr<Claimed> claimed = Claim(key);
    if (!claimed.ok()) metrics_.unavailable_claims->Increment();
    metrics_.claim_duration->Observe(absl::ToDoubleSeconds(MonotonicNow() - start));
    replica_.engine.Post(
        [key, claimed = std::move(claimed)](Scheduler& scheduler, absl::Time now) mutable {
          scheduler.FinishClaim(key, std::move(claimed), now);
        });
  });
}

void Fleet::CountState(const SessionKey& key, Position position) {
  const StateLayout state(config_.models[key.model].program);
  if (state.page_bytes() == 0) return;
  const int64_t bytes =
      state.CanonicalBytes() + PagesFor(static_cast<int64_t>(position)) * state.page_bytes();
  std::string file = replica_.engine.disk()->FileOf(key);
  if (!holdings_.Resize(file, bytes)) return;
  counts_.Post([this, file = std::move(file)] {
    // After a failure, the session's next change of size or next claim puts the count right.
    if (const auto holding = holdings_.Find(file)) directory_.Resize(holding->entry).IgnoreError();
  });
}

// Whoever takes a file swaps its ticket first. So if the ticket is still the one whose owner has
// been displaced, nobody has the file, and nobody else can come to.
absl::StatusOr<Claimed> Fleet::Claim(const SessionKey& key) {
  const std::string file = replica_.engine.disk()->FileOf(key);
  for (int attempt = 0; attempt < 8; ++attempt) {
    ABSL_ASSIGN_OR_RETURN(const FleetDirectory::Owner owner, directory_.Find(file));
    ABSL_RETURN_IF_ERROR(Displace(owner, file));
    const FleetDirectory::Entry entry{.file = file,
                                      .ticket = RandomId(),
                                      .identity = key.owner,
                                      .state_bytes = StateBytes(config_.models[key.model].program)};
    ABSL_ASSIGN_OR_RETURN(const auto won, holdings_.Swap(directory_, owner.ticket, key, entry));
    if (won) return replica_.OfVolume(Take(file, *won));
  }
  return absl::UnavailableError("other replicas keep taking it");
}

absl::Status Fleet::Displace(const FleetDirectory::Owner& owner, const std::string& file) {
  // The scheduler claims only what it does not hold.
  if (owner.replica.empty() || owner.replica == replica_.volume.replica()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const std::optional<std::string> address,
                        replica_.OfVolume(replica_.volume.AddressOf(owner.replica)));
  if (!address) return absl::OkStatus();
  absl::Status asked = peers_.Release(owner.replica, *address, file, owner.ticket);
  if (asked.ok()) return asked;
  ABSL_ASSIGN_OR_RETURN(const bool gone, replica_.BuryIfDead(owner.replica));
  if (gone) return absl::OkStatus();
  metrics_.peer_errors->Increment();
  return asked;
}

absl::StatusOr<Claimed> Fleet::Take(const std::string& file, const FleetDirectory::Won& won) {
  const Volume& volume = replica_.volume;
  Claimed claimed{.entry = {.history = DecodeHistory(won.history),
                            .other_sessions = won.other_sessions,
                            .other_state_bytes = won.other_state_bytes}};
  ABSL_ASSIGN_OR_RETURN(const std::optional<Shelf> shelf, volume.Take(file));
  if (!shelf) {
    metrics_.new_claims->Increment();
    return claimed;
  }
  Holdings::Holding holding = holdings_.Find(file).value();
  holding.taken_from = shelf;
  holdings_.Update(holding);

  absl::StatusOr<FolderContents::Found> saved = absl::DataLossError("");
  if (shelf != Shelf::kLost) saved = replica_.engine.disk()->Inspect(volume.folder() / file);
  if (absl::IsDataLoss(saved.status())) {
    if (shelf != Shelf::kLost) spdlog::error("{} is lost: {}", file, saved.status().message());
    metrics_.lost_claims->Increment();
    claimed.entry.lost = true;
    return claimed;
  }
  ABSL_RETURN_IF_ERROR(saved.status());
  // Or a loss of power could put it back on the shelf, as up to date, after it has gone further.
  ABSL_RETURN_IF_ERROR(volume.Sync(*shelf));

  const bool current = shelf == Shelf::kReleased;
  saved->current = current;
  CountState(saved->file.key, saved->file.position);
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
  std::optional<Holdings::Holding> holding = holdings_.Find(file);
  if (!holding) return absl::OkStatus();  // A claim that failed before it had won anything.

  std::optional<Shelf> shelf;
  if (job.kind == Kind::kUndoClaim) shelf = holding->taken_from;
  if (job.kind == Kind::kRelease) shelf = Shelf::kReleased;
  if (job.kind == Kind::kLose) shelf = Shelf::kLost;
  ABSL_RETURN_IF_ERROR(replica_.OfVolume(volume.Put(file, shelf)));

  if (job.kind == Kind::kRelease) {
    // The directory goes on naming this replica until the next claim, so a drain needs no Valkey.
    if (!job.replies.empty()) volume.PutReplies(file, EncodeReplies(job.replies));
    metrics_.releases->Increment();
  } else {
    if (job.kind != Kind::kUndoClaim) holding->entry.history = EncodeHistory(job.history);
    holding->vacating = true;
    holdings_.Update(*holding);
    ABSL_RETURN_IF_ERROR(directory_.Vacate(holding->entry));
  }
  holdings_.Remove(file);
  return absl::OkStatus();
}

}  // namespace rondo
