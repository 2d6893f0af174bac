// A language model's batches and the pace of its generations, which the simulation cannot judge.

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "gmock/gmock.h"
#include "server/core/scheduling/batcher.h"
#include "tests/server/scheduler_fixture.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;
using testing::SizeIs;

class GenerationTest : public SchedulerTest {
 protected:
  GenerationTest() { model_count_ = 3; }

  Append Prompt(const std::string& id) {
    Append prompt = Next(id, kLanguageModel);
    prompt.readout = Readout::kNone;
    return prompt;
  }

  std::shared_ptr<RecordedGeneration> Generate(const Append& prompt, int prompt_tokens,
                                               int64_t max_tokens, int64_t skip_tokens = 0) {
    return rig().Generate(rig().Stage(prompt, Tokens(prompt_tokens)), {.max_tokens = max_tokens},
                          skip_tokens);
  }
};

TEST_F(GenerationTest, ABatchMixesPhasesAndIsLimitedToOneSliceOnlyBesideDecodes) {
  limits_.max_batch_tokens = int64_t{3} * kSlice;
  for (const char* id : {"a", "b", "c", "d"}) Send(id, 2 * kSlice, kLanguageModel);
  EXPECT_EQ(Start(0), "prefill 2: 64 64 64");
  Send("e", 1, kLanguageModel);
  Send("f", 2, kLanguageModel);
  EXPECT_EQ(Start(1), "nothing");
  rig().Finish(0);
  EXPECT_THAT(RunAll(), ElementsAre("decode 2: 1 2 64", "prefill 2: 64 64 64", "prefill 2: 64"));
}

TEST_F(GenerationTest, DecodeThatLeavesNoRoomForASliceCannotStarveIt) {
  limits_.max_batch_tokens = kSlice;
  Generate(Prompt("a"), 1, 100);
  Send("long", kSlice, kLanguageModel);
  for (int step = 0; step < Batcher::kMaxOvertakes; ++step) EXPECT_EQ(RunOne(), "decode 2: 1");
  EXPECT_EQ(RunOne(), "prefill 2: 64");
}

TEST_F(GenerationTest, EveryBatchHasAStepOfEveryGeneration) {
  Generate(Prompt("a"), 3, 3);
  Generate(Prompt("b"), 4, 2);
  EXPECT_THAT(RunAll(),
              ElementsAre("decode 2: 3 4", "decode 2: 1 1", "decode 2: 1 1", "decode 2: 1"));
}

TEST_F(GenerationTest, PausesWhileItsClientIsBehind) {
  limits_.max_unsent_tokens = 4;
  const auto call = Generate(Prompt("a"), 1, 6);
  RunAll();
  EXPECT_THAT(call->tokens, SizeIs(4));
  EXPECT_TRUE(Describe("a", kLanguageModel).generating);
  EXPECT_TRUE(rig().scheduler().idle());
  rig().Acknowledge(*call);
  RunAll();
  EXPECT_THAT(call->tokens, SizeIs(6));
  EXPECT_EQ(call->finish, FinishReason::kLength);
}

TEST_F(GenerationTest, AClientThatNeverReadsCannotKeepItsSessionFromExpiring) {
  limits_.max_unsent_tokens = 1;
  const auto call = Generate(Prompt("a"), 1, 2);
  RunAll();
  rig().scheduler().Tick(rig().now += *limits_.idle_timeout);
  EXPECT_EQ(ReasonOf(call->answer.value()), Reason::kSessionExpired);
}

TEST_F(GenerationTest, AStalledCallDoesNotHoldUpItsRetry) {
  limits_.max_unsent_tokens = 2;
  const Append prompt = Prompt("a");
  const auto stalled = Generate(prompt, 1, 4);
  RunAll();
  const auto retry = Generate(prompt, 1, 4, /*skip_tokens=*/2);
  RunAll();
  EXPECT_EQ(retry->finish, FinishReason::kLength);
  EXPECT_EQ(stalled->latencies.size() + retry->latencies.size(), 4) << "one for each token";
}

TEST_F(GenerationTest, CancellingStopsItAtTheEndOfTheStepInFlight) {
  const auto call = Generate(Prompt("a"), 1, 100);
  RunOne();
  Start(0);
  rig().Cancel(*call);
  rig().Finish(0);
  EXPECT_EQ(ReasonOf(call->answer.value()), Reason::kCancelled);
  EXPECT_EQ(call->answer.value().position, Position{2});
  EXPECT_EQ(RunOne(), "nothing");
}

TEST_F(GenerationTest, TimesTheFirstTokenFromTheRequestAndEachOtherFromThePrevious) {
  const auto call = Generate(Prompt("a"), 1, 2);
  for (const int seconds : {1, 2, 4}) {
    rig().now += absl::Seconds(seconds);
    RunOne();
  }
  EXPECT_THAT(call->latencies, ElementsAre(absl::Seconds(3), absl::Seconds(4)));
}

TEST_F(GenerationTest, ARetryMayNotChangeItsSettingsOrSkipTokensThatDoNotExist) {
  const Append prompt = Prompt("a");
  EXPECT_EQ(ReasonOf(Generate(prompt, 1, 2, /*skip_tokens=*/1)->answer.value()),
            Reason::kUnknownSession);
  Generate(prompt, 1, 2);
  EXPECT_EQ(ReasonOf(Generate(prompt, 1, 3)->answer.value()), Reason::kBadRequest);
  RunAll();
  EXPECT_EQ(ReasonOf(Generate(prompt, 1, 3)->answer.value()), Reason::kBadRequest);
  EXPECT_EQ(ReasonOf(Generate(prompt, 1, 2, /*skip_tokens=*/3)->answer.value()),
            Reason::kBadRequest);
}

// With the seed 0 it is SplitMix64 from the state 0, whose first outputs are published.
TEST(UniformAtTest, NeverChanges) {
  EXPECT_EQ(UniformAt(0, 0), 0xe220a8p-24F);
  EXPECT_EQ(UniformAt(0, 1), 0x6e789ep-24F);
}

TEST(UniformAtTest, FillsTheIntervalEvenlyOverSeedsAndOverPositions) {
  std::array<int, 8> over_seeds{};
  std::array<int, 8> over_positions{};
  for (int index = 0; index < 8000; ++index) {
    ++over_seeds.at(static_cast<size_t>(8 * UniformAt(index, 5)));
    ++over_positions.at(static_cast<size_t>(8 * UniformAt(5, index)));
  }
  const auto even = testing::Each(testing::AllOf(testing::Gt(880), testing::Lt(1120)));
  EXPECT_THAT(over_seeds, even);
  EXPECT_THAT(over_positions, even);
}

}  // namespace
}  // namespace rondo::test
