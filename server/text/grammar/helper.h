// Grammars are compiled in a helper process: this program, started again with kGrammarHelperFlag.
// A short grammar can take xgrammar any amount of time, memory or stack, and only a process can be
// stopped from outside, or crash without harm.
//
// The server writes requests to the helper's standard input, which is a socket. Each message,
// either way, is a FrameHeader and then its bytes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "xgrammar/tokenizer_info.h"

namespace rondo {

inline constexpr std::string_view kGrammarHelperFlag = "--grammar-helper";

enum class FrameType : uint32_t {
  kVocabulary,  // For the grammars that follow: each token's size as a uint32_t, then its bytes.
  kSource,      // A GrammarSource's kind, then its text. One of the next two answers it.
  kCompiled,    // In xgrammar's JSON.
  kError,       // What is wrong with the grammar.
};

struct FrameHeader {
  FrameType type;
  uint32_t bytes;
};

// The same in both processes, as xgrammar requires.
xgrammar::TokenizerInfo MakeTokenizerInfo(const std::vector<std::string>& token_bytes);

// The helper's main function. It returns when the server closes the socket.
int RunGrammarHelper();

}  // namespace rondo
