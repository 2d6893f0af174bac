// Why a request was not carried out. proto/rondo/v1/rondo.proto explains each reason to clients.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "proto/reasons.h"

namespace rondo {

#define RONDO_ENUMERATOR(enumerator, ...) enumerator,
enum class Reason { RONDO_REASONS(RONDO_ENUMERATOR) };
#undef RONDO_ENUMERATOR

struct ReasonInfo {
  std::string_view name;
  absl::StatusCode code;  // gRPC's codes have the same numbers.
};

#define RONDO_INFO(enumerator, name, code, ...) ReasonInfo{name, absl::StatusCode::code},
inline constexpr std::array kReasonInfo = {RONDO_REASONS(RONDO_INFO)};
#undef RONDO_INFO

inline constexpr int kNumReasons = kReasonInfo.size();

constexpr std::string_view NameOf(Reason reason) {
  return kReasonInfo[static_cast<int>(reason)].name;
}

struct Refusal {
  Reason reason;
  std::string message;
};

template <typename... Pieces>
Refusal Refuse(Reason reason, const Pieces&... message) {
  return {reason, absl::StrCat(message...)};
}

Refusal ShuttingDown();

// For an append with a result that is not finite.
Refusal NotFinite(bool committed);

// A user's text as it may appear in a message: in quotes, escaped, and cut short if it is long.
std::string Quote(std::string_view text);

}  // namespace rondo
