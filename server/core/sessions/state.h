// Where a session's state is, and what is being done with it.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/time/time.h"
#include "server/core/request.h"
#include "server/core/sessions/allocation.h"
#include "server/core/sessions/session_list.h"

namespace rondo {

// What the work at the front of a session's queue needs on the device.
struct Demand {
  int64_t tokens = 0;  // The state's length while the work runs.
  bool prefill = false;
  int64_t rewind = 0;
  Session* child = nullptr;  // Of a fork.
  // For a prompt: the state's length if the generation reaches max_tokens.
  int64_t most_tokens = 0;
};

// Anyone may read this. Only StateStore changes it, through its parts.
class State {
 public:
  //   settled → restoring → settled                  To the device.
  //   settled → evicting → settled                   From the device, or from the host to the disk.
  //   settled → [save ready →] save copying → [save writing →] settled
  enum class Phase {
    kSettled,
    kRestoring,
    kEvicting,
    kSaveReady,    // The save has a disk lane, and waits for the session's running job to end.
    kSaveCopying,  // Its slot and its tail pages are on their way out.
    kSaveWriting,  // Only sealed pages are still needed, so its work goes on.
  };

  explicit State(Session* session)
      : lru_(session),
        waiting_(session),
        unpinned_(session),
        move_(session),
        file_(session),
        call_(session) {}

  Tier tier() const { return move_.tier; }
  Phase phase() const { return move_.phase; }
  // The session is new, and is in Context::awaiting_cache.
  bool awaits_cache() const { return allocation_.evictable && !allocation_.has_room(); }
  // None of the session's work may run or commit.
  bool blocked() const {
    return phase() == Phase::kRestoring || phase() == Phase::kEvicting ||
           phase() == Phase::kSaveCopying || awaits_cache();
  }

  const Allocation& allocation() const { return allocation_; }
  // Draft tokens that have been taken back, yet are still in the slot. Whatever reads it must leave
  // them out.
  int32_t dropped_tokens() const { return move_.dropped_tokens; }

  bool saved() const { return file_.version == file_.saved_version; }
  std::optional<Position> saved_position() const { return file_.saved_position; }

 private:
  friend class StateStore;
  friend class Mover;
  friend class SessionFiles;
  friend class SessionlessBudget;

  // Mover's part.
  struct Move {
    explicit Move(Session* session) : turn(session) {}

    Tier tier = Tier::kDevice;
    Phase phase = Phase::kSettled;
    Tier destination = Tier::kDevice;  // Of an eviction.
    int32_t dropped_tokens = 0;
    std::optional<int> disk_lane;
    ListHook turn;     // Where it waits for a lane of the disk or of the device.
    absl::Time since;  // When the latest move began or, once that is over, when it ended.
  };

  struct TimedHook : ListHook {
    using ListHook::ListHook;

    absl::Time since;
  };

  // SessionFiles's part.
  struct File {
    explicit File(Session* session) : unsaved(session), interval(session), quiet(session) {}

    uint64_t version = 0;  // Counts the session's changes.
    uint64_t saved_version = 0;
    std::optional<Position> saved_position;
    int64_t saved_pages = 0;  // Sealed pages that the next save need not write.
    bool may_exist = false;
    bool save_requested = false;
    TimedHook unsaved;   // Since its oldest unsaved change.
    TimedHook interval;  // Since save_interval began to run for it.
    TimedHook quiet;     // Since its latest change.
  };

  // SessionlessBudget's part.
  struct Call {
    explicit Call(Session* session) : age(session) {}

    ListHook age;  // Once it has started.
    int64_t most_pages = 0;
    int64_t promised_pages = 0;
    int64_t owed_bytes = 0;
  };

  Allocation allocation_;  // Placement's part.
  Demand demand_;          // What the session needs, while it waits for device memory.
  ListHook lru_;  // Among the busy sessions, its tier's idle ones, or those that await the cache.
  absl::Time idle_since_;
  ListHook waiting_;  // For room on the device.
  absl::Time waiting_since_;
  ListHook unpinned_;  // In the list of sessions on the device that have a reservation.
  Move move_;
  File file_;
  Call call_;
};

}  // namespace rondo
