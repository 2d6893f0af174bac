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
#include "server/backend/model_plan.h"
#include "server/base/limits.h"
#include "server/core/request.h"

namespace rondo {

struct Session;

// How many requests may wait for one piece of work: the original and its retries.
inline constexpr size_t kMaxWaiters = 16;

// Refuses one more caller if this many already wait.
std::optional<Refusal> CheckWaiters(size_t waiters);

Refusal Moving(const SessionKey& key);

// Why a caller no longer waits, if it has cancelled or its deadline has passed.
std::optional<Refusal> WhyCallerLeft(bool cancelled, absl::Time deadline, absl::Time now);

// One append of one call, which is owed exactly one outcome.
class Waiter {
 public:
  Waiter(std::shared_ptr<AppendCall> call, size_t index) : call_(std::move(call)), index_(index) {}

  std::optional<Refusal> WhyCallerLeft(absl::Time now) const {
    return rondo::WhyCallerLeft(call_->cancelled_, call_->deadline, now);
  }

  // Another request does the work, so a commit will be reported as a replay.
  void MarkRetry() { retry_ = true; }

  void Respond(AppendOutcome outcome) const;

 private:
  std::shared_ptr<AppendCall> call_;
  size_t index_;
  bool retry_ = false;
};

struct QueuedAppend : AppendSignature {
  Phase phase() const { return outsized && !draft ? Phase::kPrefill : PhaseOf(tokens); }
  Position end() const { return position + (tokens - rewind); }
  // How many tokens can be taken back after it, given how many can before.
  int64_t RewindableAfter(int64_t before) const {
    if (tokens == 0) return before - rewind;
    return draft ? tokens : 0;
  }

  // The readout of the running slice. Only an append's final slice produces the last logits.
  Readout running_readout() const {
    const bool has_last_token = tokens > 0 && tokens_done + tokens_running == tokens;
    return readout == Readout::kLastLogits && !has_last_token ? Readout::kNone : readout;
  }

  // Whether its readout lets a prefix of it come from the prefix cache.
  bool may_skip_tokens() const {
    return readout == Readout::kNone || readout == Readout::kLastLogits;
  }
  // The append's token ids. Requires a language model, and that the append has not committed.
  std::vector<int32_t> Ids(const ModelPlan& model) const;

  // A generation's prompt has no waiters of its own: the calls of the session's Generator wait for
  // it.
  bool is_prompt() const { return waiters.empty(); }

  bool may_be_retried = true;
  bool outsized = false;
  Epoch next_epoch{};  // The session's epoch once this append commits.
  std::shared_ptr<Payload> payload;
  absl::InlinedVector<Waiter, 1> waiters;  // The request that brought it, and then its retries.

  int64_t cached_tokens = 0;
  int64_t tokens_done = 0;     // Including `cached_tokens`.
  int64_t tokens_running = 0;  // In the batch that has it.
  bool not_finite = false;     // Set by the back end: see TokenRun.
  absl::Time waiting_since;
  AppendTimes times;
};

// Consumes the token that the session's Generator drew last, if it has one, and draws the next.
// With guesses at what follows it runs as a draft, and draws after each of them too.
struct Step {
  int64_t tokens() const { return std::ssize(ids) + head_guesses; }

  // That token, and then any guesses. A step that runs ahead has kNoToken until its token is drawn.
  absl::InlinedVector<int32_t, kMaxDecodeTokens> ids;
  int head_guesses = 0;  // How many guesses the MTP head makes, in place of any in `ids`.
};

// The first work of a session whose state comes from an import or from a parent.
struct IncomingState {
  // For an import: whether more parts are to come, and whether it is waiting for the next one.
  bool lacks_last_part() const { return parent == nullptr && state == nullptr; }
  bool awaits_part() const { return lacks_last_part() && pages.count == 0; }

  // Takes an import's next part, and whoever waits for it.
  void Receive(Import& part);
  // Answers the callers that wait for the current part, or for the fork.
  void Respond(const Answer& answer);

  Session* parent = nullptr;  // Has the QueuedFork that is the other half of this work.
  uint64_t upload = 0;        // `upload`, `state` and `pages` come from the latest Import.
  Lease state;
  PageRange pages;
  int64_t next_page = 0;
  bool aborted = false;
  std::vector<OnAnswer> waiters;
};

struct QueuedFork {
  Session* child;
};

using Work = std::variant<QueuedAppend, Step, IncomingState, QueuedFork, Export, Save>;

}  // namespace rondo
