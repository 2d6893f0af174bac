#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "server/text/grammar.h"
#include "server/text/token_table.h"

namespace xgrammar {
class CompiledGrammar;
}

namespace rondo {

struct MatchOptions {
  std::shared_ptr<const TokenTable> tokens;
  std::vector<int32_t> stop_ids;  // Not empty. They are allowed where the grammar may end.
  std::string after;              // Unless empty, the grammar starts once this has been drawn.
  // Whether a special token may stand for its name. A detokenizer drops those, so in a JSON string
  // or a regex's match they would break the pattern.
  bool special_tokens = false;
  // Runs a task on another thread.
  std::function<void(absl::AnyInvocable<void() &&>)> post;
};

std::shared_ptr<const Grammar> MakeGrammar(
    std::shared_ptr<const xgrammar::CompiledGrammar> compiled, MatchOptions options);

}  // namespace rondo
