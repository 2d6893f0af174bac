// When to send a request again, and what its attempts add up to.
#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/messages.h"

namespace rondo::client {

struct RetryPolicy {
  // For one call, with all its attempts and pauses.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  int max_attempts = 10;
  // Pauses double from the first to the longest, and each is cut by up to half at random.
  std::chrono::milliseconds first_pause{10};
  std::chrono::milliseconds longest_pause{500};
};

using Deadline = std::chrono::system_clock::time_point;

// True for a failure of the transport, and for Reason::kOverloaded.
bool IsTransient(const absl::Status& status);

// Repeats `attempt` while it fails transiently and the policy allows.
absl::Status Retry(const RetryPolicy& policy, absl::FunctionRef<absl::Status(Deadline)> attempt);

// The first transient failure among the results, or OK.
absl::Status FindTransient(std::span<const AppendResult> results);

// Sends again the appends that failed transiently or out of turn, as those behind a delayed one
// do, and updates their results.
void Resend(std::span<const SessionAppend> appends, std::span<AppendResult> results,
            absl::FunctionRef<std::vector<AppendResult>(std::span<const SessionAppend>)> send);

}  // namespace rondo::client
