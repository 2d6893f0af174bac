#include "server/core/refusal.h"

#include <iterator>

#include "absl/strings/escaping.h"

namespace rondo {

std::string_view NameOf(Reason reason) {
  constexpr std::string_view kNames[] = {
      "bad_request",           "bad_tensor",      "bad_value",      "too_large",
      "unknown_model",         "unknown_session", "session_closed", "session_expired",
      "session_exists",        "reply_lost",      "wrong_position", "wrong_epoch",
      "earlier_append_failed", "pool_full",       "overloaded",     "cancelled",
      "deadline_exceeded",     "shutting_down",   "device_failed",  "beyond_draft",
  };
  static_assert(std::size(kNames) == kNumReasons);
  return kNames[static_cast<int>(reason)];
}

std::string Quote(std::string_view text) {
  constexpr size_t kMaxBytes = 80;
  return absl::StrCat("'", absl::CHexEscape(text.substr(0, kMaxBytes)),
                      text.size() > kMaxBytes ? "...'" : "'");
}

}  // namespace rondo
