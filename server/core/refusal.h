// Why a request was not carried out. proto/rondo/v1/rondo.proto explains each reason to clients.
#pragma once

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace rondo {

enum class Reason {
  kBadRequest,
  kBadTensor,
  kBadValue,
  kTooLarge,
  kUnknownModel,
  kUnknownSession,
  kSessionClosed,
  kSessionExpired,
  kSessionExists,
  kReplyLost,
  kWrongPosition,
  kWrongEpoch,
  kEarlierAppendFailed,
  kPoolFull,
  kOverloaded,
  kCancelled,
  kDeadlineExceeded,
  kShuttingDown,
  kDeviceFailed,
  kBeyondDraft,
  kGenerating,
  kBadSnapshot,
  kForeignSnapshot,
  kNewerSnapshot,
  kRolledBack,
  kSessionLost,
  kDiskFailed,
  kNoStateDir,
  kQuotaExceeded,
  kUnauthenticated,
  kSessionUnavailable,
  kUnknownRegion,
  kContextFull,
};

inline constexpr int kNumReasons = static_cast<int>(Reason::kContextFull) + 1;

// For example "bad_value".
std::string_view NameOf(Reason reason);

struct Refusal {
  Reason reason;
  std::string message;
};

template <typename... Pieces>
Refusal Refuse(Reason reason, const Pieces&... message) {
  return {reason, absl::StrCat(message...)};
}

// A user's text as it may appear in a message: in quotes, escaped, and cut short if it is long.
std::string Quote(std::string_view text);

}  // namespace rondo
