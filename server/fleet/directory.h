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
#include "server/fleet/valkey.h"

namespace rondo {

// One replica's view of the record, in Valkey, of which replica owns each session. A session is
// known by the name of its file. Thread-safe; every member waits for Valkey.
//
// The record has eras. A new one begins, empty, whenever Valkey has been restarted or flushed, so
// nothing stale is ever believed. Replicas then publish what they hold and become members, and
// once all have, the era is complete. Only then does a name without an owner have none in truth.
//
// After any error, all but Greet and Publish fail at once until Resume.
class FleetDirectory {
 public:
  // A replica's claim to a name. No two have the same ticket.
  struct Entry {
    std::string file;
    std::string ticket;   // Empty in Publish for a name that has only a history.
    std::string history;  // See codec.h.
    std::string identity;
    int64_t state_bytes = 0;
  };

  struct Era {
    std::string id;
    bool joined = false;
    bool complete = false;
    std::string some_member;  // At random, if there is any.
  };

  struct Owner {
    std::string replica;  // Empty if there is none.
    std::string ticket;
  };

  struct Won {
    std::string history;
    int64_t other_sessions = 0;  // Of the entry's identity, as is the next.
    int64_t other_state_bytes = 0;
  };

  FleetDirectory(Valkey& valkey, std::string volume, std::string replica,
                 prometheus::Counter& errors);

  // Fails if the present era is that of a fleet with another volume.
  absl::StatusOr<Era> Greet();
  // Adds the entries, but displaces no owner, and then makes this replica a member.
  absl::Status Publish(const Era& era, std::span<const Entry> entries);
  void Resume(const Era& era);

  absl::StatusOr<std::vector<std::string>> Members();
  absl::Status MarkComplete();

  absl::StatusOr<Owner> Find(const std::string& file);
  // Makes this replica the owner, unless the ticket is no longer `expected`.
  absl::StatusOr<std::optional<Won>> Swap(const std::string& expected, const Entry& entry);
  // Counts the entry's state_bytes in place of the earlier ones, if the claim stands.
  absl::Status Resize(const Entry& entry);
  // Ends this claim, if it stands, and keeps its history for an hour.
  absl::Status Vacate(const Entry& entry);

  // Ends the claims and the membership of a replica that is gone.
  absl::Status Dismiss(const std::string& replica);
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
