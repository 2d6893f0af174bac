// Why a call failed. A status with a reason is a verdict: the call changed nothing, except with
// kReplyLost and a decode's kNotFinite. A failure without one, such as a lost connection or a
// timeout, leaves that in doubt. So does kUnknownRegion, if the server restarted during the call.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <string_view>

#include "absl/status/status.h"
#include "proto/reasons.h"

namespace rondo::client {

// The values of rondo.v1.Reason, which proto/rondo/v1/rondo.proto explains.
#define RONDO_ENUMERATOR(enumerator, ...) enumerator,
enum class Reason { kNone, RONDO_REASONS(RONDO_ENUMERATOR) };
#undef RONDO_ENUMERATOR

absl::Status Failure(absl::StatusCode code, Reason reason, std::string_view message,
                     std::optional<int64_t> position = std::nullopt);

Reason ReasonOf(const absl::Status& status);

// A failure with no reason.
bool IsInDoubt(const absl::Status& status);

// Where the server said that the session is, if it refused a request about a live one. With
// kRolledBack, that is the position which the session fell back to.
std::optional<int64_t> PositionOf(const absl::Status& status);

// Both use the wire's names, such as "REASON_BAD_VALUE". An unknown name gives kNone.
Reason ParseReason(std::string_view name);
std::ostream& operator<<(std::ostream& out, Reason reason);

}  // namespace rondo::client
