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
  absl::Time waiting_since;
  AppendTimes times;
};

// Draws the next token of the session's Generator, and consumes it.
struct Step {};

// The first work of a session whose state comes from an import or from a parent.
struct Arrival {
  void Tell(const Answer& answer);

  Lease state;
  Session* parent = nullptr;  // Has the QueuedFork that is the other half of this work.
  std::vector<OnAnswer> waiters;
};

struct QueuedFork {
  Session* child;
};

using Work = std::variant<QueuedAppend, Step, Arrival, QueuedFork, Export, Save>;

}  // namespace rondo
