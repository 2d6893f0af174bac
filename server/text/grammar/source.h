#pragma once

#include <string>

namespace rondo {

// What is compiled. A choice and "any JSON object" are written as one of these.
struct GrammarSource {
  enum class Kind : char { kJsonSchema, kRegex, kEbnf, kStructuralTag };

  Kind kind = Kind::kJsonSchema;
  std::string text;
};

}  // namespace rondo
