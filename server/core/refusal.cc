#include "server/core/refusal.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/escaping.h"

namespace rondo {

std::string_view NameOf(Reason reason) {
  constexpr std::string_view kNames[] = {
      "bad_request",
      "bad_tensor",
      "bad_value",
      "too_large",
      "unknown_model",
      "unknown_session",
      "session_closed",
      "session_expired",
      "session_exists",
      "reply_lost",
      "wrong_position",
      "wrong_epoch",
      "earlier_append_failed",
      "pool_full",
      "overloaded",
      "cancelled",
      "deadline_exceeded",
      "shutting_down",
      "device_failed",
      "beyond_draft",
      "generating",
      "bad_snapshot",
      "foreign_snapshot",
      "newer_snapshot",
      "rolled_back",
      "session_lost",
      "disk_failed",
      "no_state_dir",
      "quota_exceeded",
      "unauthenticated",
      "session_unavailable",
      "unknown_region",
      "context_full",
  };
  static_assert(std::size(kNames) == kNumReasons);
  return kNames[static_cast<int>(reason)];
}

std::string Quote(std::string_view text) {
  constexpr size_t kMaxBytes = 80;
  size_t size = std::min(text.size(), kMaxBytes);
  // Half a character would make the message invalid UTF-8, which Protobuf refuses to read.
  while (size > 0 && size < text.size() && (text[size] & 0xc0) == 0x80) --size;
  return absl::StrCat("'", absl::Utf8SafeCHexEscape(text.substr(0, size)),
                      size < text.size() ? "...'" : "'");
}

}  // namespace rondo
