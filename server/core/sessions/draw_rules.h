#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/backend/draws.h"
#include "server/base/refusal.h"
#include "server/core/generate.h"
#include "server/text/grammar.h"

namespace rondo {

// Applies a generation's settings: how to draw the next token, and when to stop. It depends only on
// the settings and the tokens drawn, so a generation that resumes adds its earlier tokens again and
// carries on as if it had never paused.
class DrawRules {
 public:
  explicit DrawRules(GenerateSettings settings);

  // Takes the next token drawn, and says whether the generation ends with it.
  FinishReason Add(int32_t id);

  // The sampling rules for the next draw, and for one more draw after each speculated token in
  // `guess`. The spans in the result stay valid until the next call of Add or Next.
  Draws Next(std::span<const int32_t> guess);

  // The rules for the draw after the next, in a run that has `drawn`. Not with a grammar.
  Draws AfterNext();

  // The error to report when the next draw gives kNoToken.
  Refusal WhyNoToken() const;

  int64_t tokens_left() const { return settings_.max_tokens - drawn_; }

  // The stop string that the last token completed, or nothing.
  std::string_view stop_string() const { return stop_string_; }

 private:
  SeenToken& Seen(int32_t id);

  GenerateSettings settings_;  // Without the prompt.
  int64_t drawn_ = 0;

  // Empty without penalties.
  std::vector<SeenToken> seen_;
  absl::flat_hash_map<int32_t, size_t> seen_index_;

  std::string tail_;  // For StopStrings::Add.
  std::string_view stop_string_;
  std::unique_ptr<GrammarMatcher> matcher_;
};

}  // namespace rondo
