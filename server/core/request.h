// What callers ask of the scheduler, and what it answers. proto/rondo/v1/rondo.proto has the rules.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/time/time.h"
#include "kernels/readout.h"
#include "server/base/refusal.h"
#include "server/base/session_key.h"
#include "server/core/payload.h"

namespace rondo {

// Where a session's state is.
enum class Tier { kDevice, kHost, kDisk };

inline constexpr int kNumTiers = 3;

// How a request ended, and where its session stands. The numbers are 0 if there is no session.
struct Answer {
  std::optional<Refusal> refusal;
  Epoch epoch{};
  Position position{};
  int64_t queued_tokens = 0;
  int64_t rewindable_tokens = 0;
  Tier tier = Tier::kDevice;
  std::optional<Position> saved_position;  // Where a crash would leave it.
  bool kept = false;
  bool generating = false;
  bool rolled_back = false;   // It came back from a crash, and nothing has committed since.
  int64_t cached_tokens = 0;  // Tokens of the append or prompt that came from the prefix cache.
};

// Called once, on the scheduler's thread, perhaps before the request's Submit returns. It must be
// quick, and must not call the scheduler.
using OnAnswer = absl::AnyInvocable<void(Answer) &&>;

// The part of an Append that a retry must repeat. It outlives the request, in the session's queue
// and then in the reply cache.
struct AppendSignature {
  std::string request_id;
  Position position{};
  int64_t tokens = 0;
  bool draft = false;
  int64_t rewind = 0;
  Readout readout = Readout::kOutput;
  uint64_t input_digest = 0;
};

// A rewind by itself is an append of no tokens.
struct Append {
  AppendSignature signature() const {
    return {request_id, position, tokens, draft, rewind, readout, input_digest};
  }

  SessionKey session;
  bool open = false;
  // The request names no epoch or position, as Triton's do not: the scheduler appends it after
  // whatever is queued, and fills in `epoch` and `position`. It is never retried. After a crash it
  // is refused until an append that does name them has committed.
  bool implicit_position = false;
  Epoch epoch{};
  Position position{};
  std::string request_id;
  int64_t tokens = 0;
  bool draft = false;  // Only with 1 to kMaxDecodeTokens tokens, for a model that has drafts.
  int64_t rewind = 0;  // Taken back from `position` before the tokens start.
  Readout readout = Readout::kOutput;  // The payload's output has the size that this gives.
  // A hash of the tokens' values, to tell a retry from a reused request id. 0 if it is unknown.
  uint64_t input_digest = 0;
  // It has a value so large that the state may overflow. Unless it is a draft, it runs as a prefill
  // however short it is, so that the session can be left as it was.
  bool outsized = false;

  // Either `payload` or `refusal` is set. An append that has failed validation still goes to the
  // scheduler, because its answer must give the session's position, and because a retry needs no
  // payload.
  std::shared_ptr<Payload> payload;
  std::optional<Refusal> refusal;
};

// Summed over an append's slices. `copy` and `kernel` are those of the whole batches that it was
// part of.
struct AppendTimes {
  bool operator==(const AppendTimes&) const = default;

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

  // Called when every append has its outcome, even if the call was cancelled, under the rules of
  // OnAnswer.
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

// Consecutive pages of a state, end to end in staging memory.
struct PageRange {
  int64_t first = 0;
  int64_t count = 0;
  Lease bytes;
};

// A state leaves in parts, each a request of its own, so that no buffer holds it whole.
//
// The first part has a `state`. It gets the slot's canonical form there, and the tail pages at the
// start of `pages.bytes`, which has room for kMaxTailPages. Its answer's position and
// rewindable_tokens say how many pages are sealed: see kernels/page.h. Later parts ask for ranges
// of those. Sealed pages never change, so the session carries on meanwhile.
struct Export {
  SessionKey session;
  Lease state;
  OnAnswer on_answered;
  PageRange pages;
  Epoch epoch{};  // For a later part, that of the first one's answer.
};

// A state arrives in parts too: all of its pages in order, and with the last part a `state`. Each
// part is answered once it is on the device, and only then may the next be sent. The first part
// creates the session, which takes no other work until the last. If any part fails, the session is
// removed and leaves no tombstone.
//
// A retry starts again from the first page, as another upload, and takes over from the original. If
// that has finished, each part succeeds and changes nothing.
struct Import {
  SessionKey session;
  std::string request_id;
  Position position{};
  Lease state;
  OnAnswer on_answered;
  PageRange pages;
  uint64_t upload = 0;  // The same for the parts of one call, and different for any other call.
};

// No more parts of this upload will come. Harmless if it has ended or has been taken over.
struct AbortImport {
  SessionKey session;
  uint64_t upload = 0;
};

// Answered once the copy is made. The answer describes the child on success, and the parent on
// refusal.
struct Fork {
  SessionKey parent;
  Epoch epoch{};  // The parent's epoch and position, as in an Append.
  Position position{};
  std::string request_id;
  std::string child_id;
  OnAnswer on_answered;
};

// Answered once the file is synced.
struct Save {
  SessionKey session;
  Epoch epoch{};  // The session's present one, or 0 for any.
  OnAnswer on_answered;
};

// Answered once no file can bring the session back.
struct Close {
  SessionKey session;
  Epoch epoch{};  // Any that the session has been in, or 0 for any session.
  OnAnswer on_answered;
  // An append that opens this key, and that the caller will submit next. The close is then refused
  // if that append is unfit to run. It succeeds with no effect if there is nothing to close, or if
  // the append is a retry.
  std::optional<Append> successor;
};

struct Keep {
  SessionKey session;
  Epoch epoch{};  // As in a Close.
  bool keep = true;
};

// One owner's live sessions, in order of model and then of id.
struct Listing {
  std::string owner;
  std::optional<int> model;
  std::optional<SessionKey> after;  // The last of the page before. Its owner is ignored.
  size_t limit = 0;
};

struct ListResult {
  std::vector<std::pair<SessionKey, Answer>> sessions;
  bool more = false;
};

}  // namespace rondo
