#include "client/retry.h"

#include <algorithm>
#include <cstddef>
#include <thread>
#include <utility>

#include "absl/random/random.h"
#include "client/reason.h"

namespace rondo::client {
namespace {

// proto/rondo/v1/rondo.proto explains the last two, above its reasons. The other reasons are final.
enum class Finality { kFinal, kUndecided, kTransient };

Finality FinalityOf(const absl::Status& status) {
#define RONDO_FINALITY(enumerator, name, code, finality) Finality::finality,
  constexpr Finality kByReason[] = {RONDO_REASONS(RONDO_FINALITY)};
#undef RONDO_FINALITY

  if (status.ok()) return Finality::kFinal;
  const Reason reason = ReasonOf(status);
  if (reason != Reason::kNone) return kByReason[static_cast<int>(reason) - 1];
  return absl::IsUnavailable(status) ? Finality::kTransient : Finality::kUndecided;
}

bool IsOutOfTurn(const absl::Status& status) {
  const Reason reason = ReasonOf(status);
  return reason == Reason::kWrongPosition || reason == Reason::kEarlierAppendFailed;
}

// An attempt that got no answer may have committed. If the server refuses the next one without
// looking at its request id, the outcome is still unknown, so the earlier status is kept.
absl::Status Conclude(const absl::Status& earlier, const absl::Status& later) {
  return IsInDoubt(earlier) && !IsInDoubt(later) && !IsVerdict(later) ? earlier : later;
}

}  // namespace

bool IsVerdict(const absl::Status& status) { return FinalityOf(status) == Finality::kFinal; }

bool IsTransient(const absl::Status& status) { return FinalityOf(status) == Finality::kTransient; }

std::chrono::milliseconds TimeFor(const RetryPolicy& policy, double effort) {
  return std::chrono::ceil<std::chrono::milliseconds>(policy.timeout * std::max(effort, 1.0));
}

absl::Status Retry(const RetryPolicy& policy, const std::atomic<bool>& reached, double effort,
                   absl::FunctionRef<absl::Status(Deadline)> attempt) {
  using Clock = Deadline::clock;
  const bool is_slow = effort >= 1;
  Deadline start = Clock::now();
  std::chrono::milliseconds longest = policy.first_pause;
  absl::Status status;
  for (int attempts = 1;; ++attempts) {
    const absl::Status latest = attempt((is_slow ? Clock::now() : start) + TimeFor(policy, effort));
    status = Conclude(status, latest);
    if (attempts >= policy.max_attempts || !IsTransient(status)) return status;
    // A server that is stopping may need minutes to save its sessions, and then comes back.
    if (ReasonOf(latest) == Reason::kShuttingDown || (is_slow && attempts == 1)) {
      start = Clock::now();
    }
    const auto pause = longest * absl::Uniform(absl::InsecureBitGen(), 0.5, 1.0);
    const auto elapsed = Clock::now() + pause - start;
    if (elapsed >= policy.timeout || (!reached && elapsed >= policy.first_contact)) return status;
    std::this_thread::sleep_for(pause);
    longest = std::min(2 * longest, policy.longest_pause);
  }
}

double TotalEffort(std::span<const SessionAppend> appends) {
  double effort = 0;
  for (const SessionAppend& append : appends) effort += append.effort;
  return effort;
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
