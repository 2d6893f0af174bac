// The kinds of work that wait in a session's queue.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/time/time.h"
#include "kernels/segment.h"
#include "server/core/request.h"

namespace rondo {

struct Session;

// How many requests may wait for one piece of work: the original and its retries.
inline constexpr size_t kMaxWaiters = 16;

// Whether one more may join so many.
std::optional<Refusal> CheckWaiters(size_t waiters);

Refusal ShuttingDown();
Refusal Moving(const SessionKey& key);

// Why a caller no longer waits, if it does not.
std::optional<Refusal> WhyGone(bool cancelled, absl::Time deadline, absl::Time now);

// One append of one call, which is owed exactly one outcome.
class Waiter {
 public:
  Waiter(std::shared_ptr<AppendCall> call, size_t index) : call_(std::move(call)), index_(index) {}

  std::optional<Refusal> WhyGone(absl::Time now) const {
    return rondo::WhyGone(call_->cancelled_, call_->deadline, now);
  }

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
  // How many tokens can be taken back after it, given how many can before.
  int64_t RewindableAfter(int64_t before) const {
    if (tokens == 0) return before - rewind;
    return draft ? tokens : 0;
  }

  // Of the slice that is running. Only the last has the last logits.
  Readout running_readout() const {
    const bool has_last_token = tokens > 0 && tokens_done + tokens_running == tokens;
    return readout == Readout::kLastLogits && !has_last_token ? Readout::kNone : readout;
  }

  // A generation's prompt has no waiters of its own: the calls of the session's Generator wait for
  // it.
  bool is_prompt() const { return waiters.empty(); }

  std::string request_id;
  Position position{};
  int64_t tokens = 0;
  bool draft = false;
  bool may_be_retried = true;
  int64_t rewind = 0;
  Readout readout = Readout::kOutput;
  Epoch next_epoch{};  // The session's, once this commits.
  std::shared_ptr<Payload> payload;
  absl::InlinedVector<Waiter, 1> waiters;  // The request that brought it, and then its retries.

  int64_t tokens_done = 0;
  int64_t tokens_running = 0;  // In the batch that has it.
  absl::Time waiting_since;
  AppendTimes times;
};

// Draws the next token of the session's Generator, and consumes it.
struct Step {};

// The first work of a session whose state comes from an import or from a parent.
struct Arrival {
  // Whether it is an import that has more parts to come, and whether it has none in hand.
  bool lacks_last_part() const { return parent == nullptr && state == nullptr; }
  bool awaits_part() const { return lacks_last_part() && pages.count == 0; }

  // Takes an import's next part, and whoever waits for it.
  void Receive(Import& part);
  // Answers those that wait for the part in hand, or for the fork.
  void Tell(const Answer& answer);

  Session* parent = nullptr;  // Has the QueuedFork that is the other half of this work.
  uint64_t upload = 0;        // This and the next two are as in the latest Import.
  Lease state;
  PageRange pages;
  int64_t next_page = 0;
  bool aborted = false;
  std::vector<OnAnswer> waiters;
};

struct QueuedFork {
  Session* child;
};

using Work = std::variant<QueuedAppend, Step, Arrival, QueuedFork, Export, Save>;

}  // namespace rondo
