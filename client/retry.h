// When to retry a request, and how to combine the results of its attempts.
#pragma once

#include <atomic>
#include <chrono>
#include <limits>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/messages.h"

namespace rondo::client {

struct RetryPolicy {
  // For one call, with all its attempts and pauses. A restart that takes less is ridden out. It
  // starts afresh while a generation or a snapshot flows, and while the server says that it is
  // stopping. A network on a CPU gets this long for every 128 tokens of a message.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  // A client that has never had an answer makes no new attempt after this long, since its address
  // or its certificates are probably wrong.
  std::chrono::milliseconds first_contact = std::chrono::seconds(2);
  int max_attempts = std::numeric_limits<int>::max();
  // Pauses double from the first to the longest, and each is cut by up to half at random.
  std::chrono::milliseconds first_pause{10};
  std::chrono::milliseconds longest_pause{500};
};

using Deadline = std::chrono::system_clock::time_point;

// True for a failure of the transport, and for a server that is overloaded or stopping.
bool IsTransient(const absl::Status& status);

// False for a failure that says nothing of earlier attempts at the same request.
bool IsVerdict(const absl::Status& status);

// The time for one attempt at work of this effort: see EffortOf.
std::chrono::milliseconds TimeFor(const RetryPolicy& policy, double effort);

// Repeats `attempt` while it fails transiently and the policy allows. `reached` says whether the
// server has ever answered. With an effort of 1 or more every attempt gets its whole time, and the
// timeout counts from the first failure, so that a break late in the work is still retried.
absl::Status Retry(const RetryPolicy& policy, const std::atomic<bool>& reached, double effort,
                   absl::FunctionRef<absl::Status(Deadline)> attempt);

double TotalEffort(std::span<const SessionAppend> appends);

// The first transient failure among the results, or OK.
absl::Status FindTransient(std::span<const AppendResult> results);

// Sends again the appends that failed transiently or out of turn, as those behind a delayed one
// do, and updates their results.
void Resend(std::span<const SessionAppend> appends, std::span<AppendResult> results,
            absl::FunctionRef<std::vector<AppendResult>(std::span<const SessionAppend>)> send);

}  // namespace rondo::client
