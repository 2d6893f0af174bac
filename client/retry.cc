#include "client/retry.h"

#include <algorithm>
#include <cstddef>
#include <thread>
#include <utility>

#include "absl/random/random.h"
#include "client/reason.h"

namespace rondo::client {
namespace {

bool IsOutOfTurn(const absl::Status& status) {
  const Reason reason = ReasonOf(status);
  return reason == Reason::kWrongPosition || reason == Reason::kEarlierAppendFailed;
}

// An attempt that got no answer may have committed. A server that turns the next one away without
// looking at its request id has not said otherwise, so the doubt must stand.
absl::Status Conclude(const absl::Status& earlier, const absl::Status& later) {
  switch (ReasonOf(later)) {
    case Reason::kOverloaded:
    case Reason::kShuttingDown:
    case Reason::kSessionUnavailable:
    case Reason::kUnauthenticated:
    case Reason::kCancelled:
    case Reason::kDeadlineExceeded:
      return IsInDoubt(earlier) ? earlier : later;
    default:
      return later;
  }
}

}  // namespace

bool IsTransient(const absl::Status& status) {
  const Reason reason = ReasonOf(status);
  return reason == Reason::kOverloaded || reason == Reason::kShuttingDown ||
         reason == Reason::kSessionUnavailable ||
         (reason == Reason::kNone && absl::IsUnavailable(status));
}

absl::Status Retry(const RetryPolicy& policy, const std::atomic<bool>& reached,
                   absl::FunctionRef<absl::Status(Deadline)> attempt) {
  const Deadline start = Deadline::clock::now();
  const Deadline deadline = start + policy.timeout;
  std::chrono::milliseconds longest = policy.first_pause;
  absl::Status status = attempt(deadline);
  for (int attempts = 1; attempts < policy.max_attempts && IsTransient(status); ++attempts) {
    const auto pause = longest * absl::Uniform(absl::InsecureBitGen(), 0.5, 1.0);
    const auto elapsed = Deadline::clock::now() + pause - start;
    if (elapsed >= policy.timeout || (!reached && elapsed >= policy.first_contact)) break;
    std::this_thread::sleep_for(pause);
    longest = std::min(2 * longest, policy.longest_pause);
    status = Conclude(status, attempt(deadline));
  }
  return status;
}

absl::Status FindTransient(std::span<const AppendResult> results) {
  const auto found = std::ranges::find_if(results, IsTransient, &AppendResult::status);
  return found == results.end() ? absl::OkStatus() : found->status;
}

void Resend(std::span<const SessionAppend> appends, std::span<AppendResult> results,
            absl::FunctionRef<std::vector<AppendResult>(std::span<const SessionAppend>)> send) {
  std::vector<SessionAppend> again;
  std::vector<AppendResult*> earlier;
  for (size_t i = 0; i < appends.size(); ++i) {
    if (IsTransient(results[i].status) || IsOutOfTurn(results[i].status)) {
      again.push_back(appends[i]);
      earlier.push_back(&results[i]);
    }
  }
  std::vector<AppendResult> later = send(again);
  for (size_t i = 0; i < later.size(); ++i) {
    later[i].status = Conclude(earlier[i]->status, later[i].status);
    *earlier[i] = std::move(later[i]);
  }
}

}  // namespace rondo::client
