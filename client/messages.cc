#include "client/messages.h"

#include <algorithm>

#include "absl/random/random.h"
#include "absl/strings/str_format.h"

namespace rondo::client {

void KeepLast(Drawn& drawn, int64_t tokens) {
  const auto trim = [&](auto& values) {
    values.erase(values.begin(), values.end() - std::min(tokens, std::ssize(values)));
  };
  trim(drawn.token_ids);
  trim(drawn.log_probabilities);
  trim(drawn.top_tokens);
}

std::string NewRequestId() {
  absl::BitGen random;
  return absl::StrFormat("%016x%08x", random(), random() >> 32);
}

}  // namespace rondo::client
