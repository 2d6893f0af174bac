// The simulation's generations without a session, and prompts that exercise the prefix cache.

#include <algorithm>
#include <functional>
#include <utility>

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
  const GenerateSettings settings{.max_tokens = 1 + Below(Chance(20) ? 100 : 8),
                                  .seed = random_(),
                                  .stop_ids = {Below(size_t{2} * kVocabulary)}};
  const Append header{.session = {.model = kLanguageModel}, .readout = Readout::kNone};
  const int64_t room = rig_.ModelOf(header.session).max_context_tokens - std::ssize(prompt);
  std::vector expected = DrawTokens(prompt, settings, std::min(settings.max_tokens, room));
  const auto stop = std::ranges::find(expected, settings.stop_ids[0], &SampledToken::id);
  if (stop != expected.end()) expected.erase(stop + 1, expected.end());
  sessionless_.push_back(
      {.call = rig_.Generate(rig_.Stage(header, prompt), settings, 0, AnyTimeout()),
       .expected = std::move(expected)});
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

// Such a session is in no tier.
bool Simulation::AnyAwaitsCache(const SchedulerStats& stats) {
  int64_t sessions = absl::c_accumulate(stats.sessions, int64_t{0});
  for (const SchedulerStats::TierUse& use : stats.tiers) sessions -= use.sessions;
  return sessions > 0;
}

// Starts a prefill, which may use cache entries, and fills all other room with imports. The
// clients' new sessions then have to wait for those entries.
void Simulation::CrowdThePool() {
  for (int prompts = 0; prompts < 3; ++prompts) {
    SendSessionless();
    oracle_.Check();
  }
  for (int lane = 0; lane < rig_.limits.lanes; ++lane) {
    if (rig_.scheduler().lane_busy(lane)) AdvanceLane(lane);
    oracle_.Check();
    AdvanceLane(lane);
    oracle_.Check();
  }
  do {
    const SessionKey& key = crowd_.emplace_back(0, absl::StrCat("crowd ", crowd_.size()));
    Upload upload{.creation = {.session = key, .request_id = absl::StrCat(++last_request_id_)}};
    SendPart(upload);
    oracle_.Check();
  } while (oracle_.Find(crowd_.back()) != nullptr &&
           !AnyAwaitsCache(rig_.scheduler().CollectStats()));
}

void Simulation::CloseTheCrowd() {
  for (const SessionKey& key : std::exchange(crowd_, {})) Close(key, Epoch{});
}

}  // namespace rondo::test
