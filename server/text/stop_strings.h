#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/text/token_table.h"

namespace rondo {

// Finds strings in the text of a stream of tokens, wherever the tokens happen to cut them.
class StopStrings {
 public:
  // None of the strings may be empty.
  StopStrings(std::shared_ptr<const TokenTable> tokens, std::vector<std::string> strings);

  // Returns the string that this token completes, or nothing. Of several, it is the one that ends
  // first, and then the longest. `tail` is the caller's memory of the stream, and starts empty.
  std::string_view Add(int32_t id, std::string& tail) const;

 private:
  std::shared_ptr<const TokenTable> tokens_;
  std::vector<std::string> strings_;  // The longest first.
};

}  // namespace rondo
