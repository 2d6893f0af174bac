#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "client/messages.h"
#include "client/model.h"
#include "client/reason.h"
#include "client/session.h"
#include "gmock/gmock.h"
#include "proto/reasons.h"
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
#define RONDO_CODE(enumerator, name, code, ...) absl::StatusCode::code,
  constexpr absl::StatusCode kCodes[] = {absl::StatusCode::kUnknown, RONDO_REASONS(RONDO_CODE)};
#undef RONDO_CODE
  return kCodes[static_cast<int>(reason)];
}

MATCHER(IsOk, "") { return StatusIn(arg).ok(); }

// Has the reason, its code, and a message that contains `cause`.
MATCHER_P2(IsRefused, reason, cause, "") {
  const absl::Status status = StatusIn(arg);
  return client::ReasonOf(status) == reason && status.code() == CodeOf(reason) &&
         absl::StrContains(status.message(), cause);
}

inline auto IsRefused(client::Reason reason) { return IsRefused(reason, ""); }

// A failure with that code and no reason, after which the request may or may not have committed.
MATCHER_P(IsInDoubt, code, "") {
  return StatusIn(arg).code() == code && client::ReasonOf(StatusIn(arg)) == client::Reason::kNone;
}

// For a client::TensorInfo.
inline auto IsTensor(const std::string& name, const std::vector<int64_t>& shape) {
  return testing::AllOf(testing::Field(&client::TensorInfo::name, name),
                        testing::Field(&client::TensorInfo::shape, shape));
}

// These match an Exit. FailsWith needs both of its strings in standard error.
MATCHER_P(Prints, text, "") { return arg.code == 0 && absl::StrContains(arg.out, text); }
MATCHER(Succeeds, "") { return arg.code == 0; }
MATCHER_P2(FailsWith, first, second, "") {
  return (arg.code == 1 || arg.code == 2) && absl::StrContains(arg.err, first) &&
         absl::StrContains(arg.err, second);
}

}  // namespace rondo::test
