// A session, which belongs to the scheduler's thread.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>

#include "absl/time/time.h"
#include "kernels/slot.h"
#include "server/core/record.h"
#include "server/core/request.h"
#include "server/core/sessions/generator.h"
#include "server/core/sessions/line.h"
#include "server/core/sessions/reply_cache.h"
#include "server/core/sessions/work.h"
#include "server/core/state/placement.h"

namespace rondo {

// What has become of the draft that last wrote a session's slot. All zeros if there is none.
struct Draft {
  Draft After(const QueuedAppend& append) const;

  int64_t rewindable = 0;
  int64_t dropped = 0;  // Taken back, yet still in the slot. Whatever reads it must leave them out.
};

// What the scheduler does with a session's state of its own accord. None of the session's work runs
// meanwhile, and the session does not count as busy.
enum class Errand { kNone, kRestore, kEvict, kSave };

struct Session {
  // The work that is running or is the next to run, if there is any and it is of this kind.
  template <typename Kind>
  Kind* front() {
    return queue.empty() ? nullptr : std::get_if<Kind>(&queue.front());
  }

  // Finds no prompt.
  QueuedAppend* FindQueued(std::string_view request_id);

  // Where the session will stand once its queued appends have committed.
  struct Outlook {
    Epoch epoch;
    Position position;
    Draft draft;
    int64_t queued_tokens = 0;
  };
  Outlook LookAhead() const;

  // Says where the session stands, or nothing if it has ended.
  Answer MakeAnswer(std::optional<Refusal> refusal = std::nullopt) const;

  bool on_errand() const { return errand != Errand::kNone; }
  bool saved() const { return version == saved_version; }

  SessionKey key;
  SessionRecord record;  // As committed, as are the next three.
  Position position{};
  Draft draft;
  bool has_state = false;    // Until the opening work commits, its berth holds a stranger's bytes.
  bool rolled_back = false;  // As in an Answer.
  Link unsettled{this};      // See Context::Touch.

  // Kept by SessionTable.
  bool live = true;  // False once ended. It lingers, with its berth, while any job has it.
  Link expiry{this};
  absl::Time idle_since;

  // Kept by Queues.
  std::list<Work> queue;
  bool running = false;  // A lane has the front of the queue, which nothing may then remove.
  std::unique_ptr<Generator> generator;
  Link generating{this};
  ReplyCache::Chain replies;

  // Kept by Ownership.
  bool leaving = false;  // Its last work is the save that hands it to another replica.

  // Kept by Batcher.
  Link turn{this};       // Where the front work waits: for a lane, a spare or a slot.
  Slot spare = kNoSlot;  // Where the prefill at the front writes.

  // Kept by Mover.
  Tier tier = Tier::kDevice;
  Berth berth;
  Errand errand = Errand::kNone;
  Link errand_turn{this};  // Where an errand or a wanted save waits, for a lane of either kind.
  Link resting{this};      // Among those that may be moved down.
  absl::Time resting_since;
  absl::Time move_since;  // When its latest move was called for, or once that is over, its end.

  // Kept by Archive.
  uint64_t version = 0;  // Counts its changes.
  uint64_t saved_version = 0;
  std::optional<Position> saved_position;
  bool may_have_file = false;
  bool save_wanted = false;
  std::optional<int> disk_lane;
  Link unsaved{this};
  absl::Time unsaved_since;
};

}  // namespace rondo
