#pragma once

#include <ostream>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "client/messages.h"
#include "client/reason.h"
#include "client/session.h"
#include "gmock/gmock.h"
#include "tests/e2e/harness/process.h"

namespace rondo::client {

inline void PrintTo(const AppendResult& result, std::ostream* out) {
  *out << result.status << " at position " << result.position;
}

inline void PrintTo(const Progress& progress, std::ostream* out) {
  *out << progress.status << " after " << progress.tokens << " tokens";
}

}  // namespace rondo::client

namespace rondo::test {

inline void PrintTo(const Exit& exit, std::ostream* out) {
  *out << "exit code " << exit.code << "\n" << exit.out << exit.err;
}

inline absl::Status StatusIn(const absl::Status& status) { return status; }
inline absl::Status StatusIn(const client::AppendResult& result) { return result.status; }
inline absl::Status StatusIn(const client::Progress& progress) { return progress.status; }
template <typename Value>
absl::Status StatusIn(const absl::StatusOr<Value>& value) {
  return value.status();
}

// The code that the wire contract gives each reason.
inline absl::StatusCode CodeOf(client::Reason reason) {
  using enum client::Reason;
  using Code = absl::StatusCode;
  if (reason <= kTooLarge || (reason >= kBadSnapshot && reason <= kNewerSnapshot)) {
    return Code::kInvalidArgument;
  }
  if (reason <= kSessionExpired) return Code::kNotFound;
  if (reason <= kReplyLost) return Code::kAlreadyExists;
  if (reason == kEarlierAppendFailed) return Code::kAborted;
  if (reason == kPoolFull || reason == kOverloaded || reason == kQuotaExceeded) {
    return Code::kResourceExhausted;
  }
  if (reason == kCancelled) return Code::kCancelled;
  if (reason == kDeadlineExceeded) return Code::kDeadlineExceeded;
  if (reason == kShuttingDown || reason == kSessionUnavailable) return Code::kUnavailable;
  if (reason == kDeviceFailed || reason == kDiskFailed) return Code::kInternal;
  if (reason == kContextFull || reason == kNotFinite) return Code::kOutOfRange;
  if (reason == kSessionLost) return Code::kDataLoss;
  return reason == kUnauthenticated ? Code::kUnauthenticated : Code::kFailedPrecondition;
}

MATCHER(IsOk, "") { return StatusIn(arg).ok(); }

// Has the reason, its code, and a message that contains `cause`.
MATCHER_P2(IsRefused, reason, cause, "") {
  const absl::Status status = StatusIn(arg);
  return client::ReasonOf(status) == reason && status.code() == CodeOf(reason) &&
         absl::StrContains(status.message(), cause);
}

inline auto IsRefused(client::Reason reason) { return IsRefused(reason, ""); }

// A failure with that code and no reason.
MATCHER_P(IsInDoubt, code, "") {
  return StatusIn(arg).code() == code && client::ReasonOf(StatusIn(arg)) == client::Reason::kNone;
}

// For an Exit.
MATCHER_P(Prints, text, "") { return arg.code == 0 && absl::StrContains(arg.out, text); }
MATCHER(Succeeds, "") { return arg.code == 0; }
MATCHER_P2(FailsWith, first, second, "") {
  return (arg.code == 1 || arg.code == 2) && absl::StrContains(arg.err, first) &&
         absl::StrContains(arg.err, second);
}

}  // namespace rondo::test
