// A session, which belongs to the scheduler's thread.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "server/core/record.h"
#include "server/core/request.h"
#include "server/core/sessions/generator.h"
#include "server/core/sessions/reply_cache.h"
#include "server/core/sessions/session_list.h"
#include "server/core/sessions/state.h"
#include "server/core/sessions/work.h"

namespace rondo {

struct Session {
  // The work that is running or is the next to run, if there is any and it is of this kind.
  template <typename Kind>
  Kind* front() {
    return queue.empty() ? nullptr : std::get_if<Kind>(&queue.front());
  }

  // Whether this stands for a generation without a session. It has no id, file or tombstone, stays
  // on the device, and ends with its generation.
  bool is_sessionless() const { return key.id.empty(); }

  // If this is a fork's child that has yet to get its state, the parent. Otherwise null.
  Session* forking_parent() {
    const auto* incoming = front<IncomingState>();
    return incoming != nullptr ? incoming->parent : nullptr;
  }

  // Ignores a generation's prompt.
  QueuedAppend* FindQueued(std::string_view request_id);

  // Where the session will stand once its queued appends have committed.
  struct Projection {
    Epoch epoch;
    Position position;
    int64_t rewindable_tokens = 0;
    int64_t queued_tokens = 0;
  };
  Projection LookAhead() const;

  // Says where the session stands, or nothing if it has ended.
  Answer MakeAnswer(std::optional<Refusal> refusal = std::nullopt) const;

  SessionKey key;
  // This, `position`, `rewindable_tokens` and `has_state` change only at a commit.
  SessionRecord record;
  Position position{};
  int64_t rewindable_tokens = 0;  // Of its open draft.
  bool has_state = false;    // Until the first commit, its slot holds another session's old bytes.
  bool blank = true;         // Its state is zeros: no token, import or parent has touched it.
  bool rolled_back = false;  // As in an Answer.
  ListHook dirty{this};      // See Context::MarkDirty.

  // Kept by SessionTable.
  bool live = true;  // False once ended. It lingers, with its room, while any job has it.
  ListHook expiry{this};
  ListHook owners_expiry{this};
  absl::Time idle_since;
  int64_t charged_pages = 0;  // Against its owner's quota.
  // If not 0, the fleet has yet to allow `charged_pages`: see FleetJob.
  uint64_t awaited_grant = 0;

  // Kept by Queues.
  std::list<Work> queue;
  // How many works at the front of the queue lanes have, which nothing may then remove. It is 2
  // while a step runs ahead.
  int running = 0;
  std::unique_ptr<Generator> generator;
  ListHook generating{this};
  ReplyCache::Chain replies;
  // For prompt lookup: its latest tokens since it came to the device.
  std::vector<int32_t> recent_ids;

  // Kept by Ownership.
  bool leaving = false;  // Its last work is the save that hands it to another replica.

  // Kept by Batcher.
  ListHook turn{this};  // Where the front work waits for a lane.

  State state{this};
};

}  // namespace rondo
