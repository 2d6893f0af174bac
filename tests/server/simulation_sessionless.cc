// The simulation's generations without a session, and prompts that exercise the prefix cache.

#include <algorithm>
#include <functional>

#include "gmock/gmock.h"
#include "tests/server/simulation.h"

namespace rondo::test {

// Each block of 64 tokens is all ones or all twos, so prompts often share a prefix.
Words Simulation::AnyPrompt() {
  Words tokens;
  for (int blocks = 1 + Below(3); blocks > 0; --blocks) {
    tokens.resize(tokens.size() + kPageTokens, Chance(65) ? 1 : 2);
  }
  for (int rest = Below(5); rest > 0; --rest) tokens.push_back(Below(kVocabulary));
  return tokens;
}

void Simulation::SendSessionless() {
  const Words prompt = Chance(70) ? AnyPrompt() : Words(1 + Below(20), random_());
  const GenerateSettings settings{.max_tokens = 1 + Below(Chance(20) ? 100 : 8), .seed = random_()};
  const Append header{.session = {.model = kLanguageModel}, .readout = Readout::kNone};
  const int64_t room = rig_.ModelOf(header.session).max_context_tokens - std::ssize(prompt);
  sessionless_.push_back(
      {.call = rig_.Generate(rig_.Stage(header, prompt), settings, 0, AnyTimeout()),
       .expected = DrawTokens(prompt, settings, std::min(settings.max_tokens, room))});
}

void Simulation::JudgeSessionless() {
  std::erase_if(sessionless_, [this](const Sessionless& each) {
    const auto& [call, expected] = each;
    EXPECT_LE(call->tokens.size(), expected.size());
    EXPECT_TRUE(std::ranges::equal(call->tokens, expected | std::views::take(call->tokens.size())));
    if (!call->answer) return false;
    const std::optional<Reason> reason = ReasonOf(*call->answer);
    ++tally_[absl::StrCat("sessionless, ", reason ? NameOf(*reason) : "finished")];
    if (call->answer->cached_tokens > 0) ++tally_["cache hit"];
    if (!reason) {
      EXPECT_EQ(call->tokens.size(), expected.size());
    } else if (reason == Reason::kCancelled || reason == Reason::kDeadlineExceeded) {
      EXPECT_TRUE(call->GoneAt(rig_.now));
    } else {
      EXPECT_THAT(*reason,
                  testing::AnyOf(Reason::kOverloaded, Reason::kPoolFull, Reason::kShuttingDown,
                                 Reason::kDeviceFailed, Reason::kDiskFailed));
    }
    return true;
  });
}

}  // namespace rondo::test
