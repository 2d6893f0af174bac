#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "prometheus/counter.h"
#include "server/base/limits.h"
#include "server/fleet/valkey.h"

namespace rondo {

// One replica's client of the directory in Valkey, which records the owner of each session. A
// session is known by the name of its file. Thread-safe; every member waits for Valkey.
//
// An era is the life of the directory's data. A new, empty one begins whenever Valkey has been
// restarted or flushed, so stale data is never used. Each replica then publishes its claims and
// becomes a member. The era is complete once all have, and only then does a missing entry mean that
// a session has no owner.
//
// After any error, all but FetchEra and Publish fail at once until Resume.
class FleetDirectory {
 public:
  // A replica's claim to a session. The ticket is a random id of the claim, for compare-and-swap.
  struct Entry {
    std::string file;
    std::string ticket;   // Empty in Publish for a session that has ended.
    std::string history;  // See codec.h.
    std::string identity;
    int64_t state_bytes = 0;
  };

  struct Era {
    std::string id;
    bool joined = false;
    bool complete = false;
    std::string some_member;  // One chosen at random, if there is any.
  };

  struct Owner {
    std::string replica;  // Empty if there is none.
    std::string ticket;
  };

  struct SwapResult {
    std::string history;
    Usage other_usage;  // Of the entry's identity, apart from this session.
  };

  FleetDirectory(Valkey& valkey, std::string volume, std::string replica,
                 prometheus::Counter& errors);

  // Starts a new era if Valkey has none. Fails if Valkey serves a fleet with another volume.
  absl::StatusOr<Era> FetchEra();
  // Adds the entries, but displaces no owner, and then makes this replica a member.
  absl::Status Publish(const Era& era, std::span<const Entry> entries);
  void Resume(const Era& era);

  absl::StatusOr<std::vector<std::string>> Members();
  absl::Status MarkComplete();

  absl::StatusOr<Owner> Find(const std::string& file);
  // Makes this replica the owner, unless the ticket is no longer `expected`.
  absl::StatusOr<std::optional<SwapResult>> CompareAndSwap(const std::string& expected,
                                                           const Entry& entry);
  // Updates the claim's state_bytes, if it is still this replica's. Returns false, and changes
  // nothing, if its identity would then have more than `limit`.
  absl::StatusOr<bool> Resize(const Entry& entry, std::optional<int64_t> limit);
  // Deletes this claim, unless another has replaced it, and keeps its history for an hour.
  absl::Status DeleteClaim(const Entry& entry);

  // Ends the claims and the membership of a replica that is gone.
  absl::Status RemoveReplica(const std::string& replica);
  // Deletes some of the keys of earlier eras, which a Valkey that saves its data brings back.
  absl::Status Purge();

 private:
  using Values = std::vector<std::string>;

  // The script follows a prelude that fails unless the era is the present one.
  absl::StatusOr<Values> Run(std::string_view script, Values arguments);
  absl::StatusOr<Values> RunIn(const std::string& era, std::string_view script, Values arguments);
  absl::StatusOr<Values> Send(std::string_view script, const Values& arguments);

  Valkey& valkey_;
  const std::string volume_;
  const std::string replica_;
  prometheus::Counter& errors_;

  std::mutex mutex_;
  absl::StatusOr<std::string> era_ = absl::UnavailableError("Valkey has not answered yet");
};

}  // namespace rondo
