#include "server/base/refusal.h"

#include <algorithm>

#include "absl/strings/escaping.h"

namespace rondo {

Refusal ShuttingDown() { return Refuse(Reason::kShuttingDown, "the server is shutting down"); }

Refusal NotFinite(bool committed) {
  return Refuse(Reason::kNotFinite,
                "the append gave a value that is not finite: its inputs or the session's state are "
                "too large for the model's dtype; ",
                committed ? "its tokens have committed" : "the session is as it was");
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
