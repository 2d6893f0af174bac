#include "server/text/stop_strings.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace rondo {

StopStrings::StopStrings(std::shared_ptr<const TokenTable> tokens, std::vector<std::string> strings)
    : tokens_(std::move(tokens)), strings_(std::move(strings)) {
  std::ranges::stable_sort(strings_, std::greater(), &std::string::size);
}

std::string_view StopStrings::Add(int32_t id, std::string& tail) const {
  const size_t old_size = tail.size();
  tail += tokens_->bytes()[id];

  std::string_view found;
  size_t found_end = std::string::npos;
  for (const std::string& string : strings_) {
    // A match must end in the new bytes.
    const size_t start = tail.find(string, old_size - std::min(old_size, string.size() - 1));
    if (start == std::string::npos || start + string.size() >= found_end) continue;
    found = string;
    found_end = start + string.size();
  }
  const size_t longest = strings_.empty() ? 0 : strings_.front().size();
  tail.erase(0, tail.size() - std::min(tail.size(), longest));
  return found;
}

}  // namespace rondo
