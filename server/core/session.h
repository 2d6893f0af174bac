// A session and the work queued on it. All of it belongs to the scheduler's thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/time/time.h"
#include "kernels/segment.h"
#include "kernels/slot.h"
#include "server/core/request.h"

namespace rondo {

// One append of one call, which is owed exactly one outcome.
class Waiter {
 public:
  Waiter(std::shared_ptr<AppendCall> call, size_t index) : call_(std::move(call)), index_(index) {}

  // Why the caller no longer waits, if it does not.
  std::optional<Refusal> WhyGone(absl::Time now) const;

  // Another request does the work, so a commit will be reported as a replay.
  void MarkRetry() { retry_ = true; }

  void Tell(AppendOutcome outcome) const;

 private:
  std::shared_ptr<AppendCall> call_;
  size_t index_;
  bool retry_ = false;
};

struct QueuedAppend {
  Phase phase() const { return PhaseOf(tokens); }
  Position end() const { return position + (tokens - rewind); }

  std::string request_id;
  Position position{};
  int64_t tokens = 0;
  bool draft = false;
  int64_t rewind = 0;
  Epoch next_epoch{};  // The session's, once this commits.
  std::shared_ptr<Payload> payload;
  // The request that brought it, and then its retries. Never empty while it is queued.
  absl::InlinedVector<Waiter, 1> waiters;

  int64_t tokens_done = 0;
  absl::Time waiting_since;
  AppendTimes times;
};

using Work = std::variant<QueuedAppend, Export, Import>;

// What has become of the draft that last wrote a session's slot. All zeros if there is none.
struct Draft {
  Draft After(const QueuedAppend& append) const;

  int64_t rewindable = 0;
  int64_t dropped = 0;  // Taken back, yet still in the slot. Whatever reads it must leave them out.
};

// Fingerprints of a session's latest commits. They only choose between refusals, "your reply is
// lost" or "wrong position or epoch", so neither forgetting nor a collision can run an append
// twice.
class RecentCommits {
 public:
  static constexpr size_t kCapacity = 256;

  void Add(Epoch epoch, std::string_view request_id, Position position);
  bool Contains(Epoch epoch, std::string_view request_id, Position position) const;

 private:
  std::vector<size_t> ring_;
  size_t oldest_ = 0;
};

struct Session {
  // The work that is running, or is the next to run.
  QueuedAppend* front_append() { return std::get_if<QueuedAppend>(&queue.front()); }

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

  SessionKey key;
  std::string opening_request;  // The id of the append or import that created it.
  Epoch first_epoch{};          // Later than every epoch of the earlier sessions with this key.
  Epoch epoch{};                // Committed, as are the next two.
  Position position{};
  Draft draft;
  RecentCommits recent_commits;

  Slot slot = kNoSlot;
  bool has_state = false;  // Until the opening work commits, the slot holds a stranger's bytes.

  std::list<Work> queue;
  bool running = false;  // A lane has the front of the queue, which nothing may then remove.

  // Kept by SessionTable.
  bool live = true;  // False once ended. It lingers, with its slot, while it is running.
  std::optional<absl::Time> idle_since;
  std::list<Session>::iterator place;

  // Kept by Batcher.
  std::deque<Session*>* line = nullptr;  // Where it waits for a lane.
  Slot spare = kNoSlot;                  // Where the prefill at the front writes.
};

}  // namespace rondo
