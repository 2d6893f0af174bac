// What callers ask of the scheduler, and what it answers. proto/rondo/v1/rondo.proto has the rules.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/time/time.h"
#include "server/core/payload.h"
#include "server/core/refusal.h"

namespace rondo {

// A stretch of a session's life in which no position is used twice: a rewind starts a new one. No
// two sessions share an epoch, and none has the epoch 0.
enum class Epoch : uint64_t {};

// A count of the tokens that a session has consumed.
enum class Position : uint64_t {};

constexpr Position operator+(Position position, int64_t tokens) {
  return Position{static_cast<uint64_t>(position) + tokens};
}

struct SessionKey {
  static constexpr int kNoModel = -1;  // Only in an append that arrives refused.

  int model = kNoModel;
  std::string id;

  bool operator==(const SessionKey&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const SessionKey& key) {
    return Hash::combine(std::move(hash), key.model, key.id);
  }
};

// How a request ended, and where its session stands. The numbers are 0 if there is no session.
struct Answer {
  std::optional<Refusal> refusal;
  Epoch epoch{};
  Position position{};
  int64_t queued_tokens = 0;
  int64_t rewindable_tokens = 0;
};

// A rewind by itself is an append of no tokens.
struct Append {
  SessionKey session;
  bool open = false;
  Epoch epoch{};
  Position position{};
  std::string request_id;
  int64_t tokens = 0;
  bool draft = false;  // Only with 1 to kMaxDecodeTokens tokens, for a model that has drafts.
  int64_t rewind = 0;  // Taken back from `position` before the tokens start.

  // One of these two is set. An append that the caller already knows cannot run still comes to the
  // scheduler: its answer gives the position, and a retry needs no payload.
  std::shared_ptr<Payload> payload;
  std::optional<Refusal> refusal;
};

// Summed over an append's slices. The last two are those of the whole batches that it was part of.
struct AppendTimes {
  absl::Duration queue;
  absl::Duration copy;
  absl::Duration kernel;
};

struct AppendOutcome {
  Answer answer;                     // After a commit, its position is just past the append.
  std::shared_ptr<Payload> payload;  // Set if the append committed.
  bool replayed = false;
  // Set in exactly one outcome for each commit, however many requests are told of it.
  std::optional<AppendTimes> times;
};

// The appends of one message. Its members belong to the scheduler from Scheduler::Submit until
// OnAnswered. After that the outcomes are the caller's, but `appends` must not change.
class AppendCall {
 public:
  virtual ~AppendCall() = default;

  // Called once, on the scheduler's thread, when every append has its outcome, even if the call was
  // cancelled. It must be quick, and must not call the scheduler.
  virtual void OnAnswered() = 0;

  std::vector<Append> appends;  // The scheduler takes their payloads.
  absl::Time deadline = absl::InfiniteFuture();
  std::vector<AppendOutcome> outcomes;

 private:
  friend class Scheduler;
  friend class Waiter;

  size_t unanswered_ = 0;
  bool cancelled_ = false;
};

struct Export {
  SessionKey session;
  Lease state;                                      // Receives the canonical state.
  absl::AnyInvocable<void(Answer) &&> on_answered;  // Under the rules of AppendCall::OnAnswered.
};

struct Import {
  SessionKey session;
  std::string request_id;
  Position position{};
  Lease state;
};

}  // namespace rondo
