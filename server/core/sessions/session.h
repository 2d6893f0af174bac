// A session, which belongs to the scheduler's thread.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>

#include "absl/time/time.h"
#include "server/core/record.h"
#include "server/core/request.h"
#include "server/core/sessions/generator.h"
#include "server/core/sessions/line.h"
#include "server/core/sessions/reply_cache.h"
#include "server/core/sessions/state.h"
#include "server/core/sessions/work.h"

namespace rondo {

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
    int64_t rewindable_tokens = 0;
    int64_t queued_tokens = 0;
  };
  Outlook LookAhead() const;

  // Says where the session stands, or nothing if it has ended.
  Answer MakeAnswer(std::optional<Refusal> refusal = std::nullopt) const;

  SessionKey key;
  SessionRecord record;  // As committed, as are the next three.
  Position position{};
  int64_t rewindable_tokens = 0;  // Of its open draft.
  bool has_state = false;    // Until the opening work commits, its slot holds a stranger's bytes.
  bool rolled_back = false;  // As in an Answer.
  Link unsettled{this};      // See Context::Touch.

  // Kept by SessionTable.
  bool live = true;  // False once ended. It lingers, with its room, while any job has it.
  Link expiry{this};
  Link owners_expiry{this};
  absl::Time idle_since;
  int64_t charged_pages = 0;  // Against its owner's quota.

  // Kept by Queues.
  std::list<Work> queue;
  bool running = false;  // A lane has the front of the queue, which nothing may then remove.
  std::unique_ptr<Generator> generator;
  Link generating{this};
  ReplyCache::Chain replies;

  // Kept by Ownership.
  bool leaving = false;  // Its last work is the save that hands it to another replica.

  // Kept by Batcher.
  Link turn{this};  // Where the front work waits for a lane.

  State state{this};
};

}  // namespace rondo
