// Speculative decoding, by prompt lookup and by a model's own head. The simulation covers it too.

#include "server/core/sessions/speculation.h"

#include <array>
#include <memory>
#include <vector>

#include "gmock/gmock.h"
#include "server/core/sessions/prompt_lookup.h"
#include "tests/server/scheduler_fixture.h"

namespace rondo::test {
namespace {

std::vector<int32_t> GuessOf(const PromptLookup& lookup) {
  std::vector<int32_t> guess(4);
  if (!lookup.Guess(guess)) guess.clear();
  return guess;
}

TEST(LookupTest, CopiesWhatFollowedAndFindsItsPlaceAgainAfterAnEdit) {
  PromptLookup lookup(std::array{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13}, /*more=*/1000);
  for (const int32_t id : {1, 2}) lookup.Add(id);
  EXPECT_THAT(GuessOf(lookup), testing::IsEmpty());
  lookup.Add(3);
  EXPECT_THAT(GuessOf(lookup), testing::ElementsAre(4, 5, 6, 7));
  lookup.Add(99);
  EXPECT_THAT(GuessOf(lookup), testing::IsEmpty());
  for (const int32_t id : {5, 6, 7}) lookup.Add(id);
  EXPECT_THAT(GuessOf(lookup), testing::ElementsAre(8, 9, 10, 11));
}

TEST(LookupTest, RepeatsAPhraseThatIsShorterThanTheGuess) {
  PromptLookup lookup(std::array{1, 2, 1, 2}, /*more=*/1000);
  lookup.Add(1);
  EXPECT_THAT(GuessOf(lookup), testing::ElementsAre(2, 1, 2, 1));
}

TEST(SpeculationPolicyTest, GuessesLessAsAccuracyFallsOrLoadRises) {
  const ModelPlan model{.weight_parity_tokens = 128};
  Speculation speculation(model);
  EXPECT_EQ(speculation.GuessesByLookup(0.9), kMaxDecodeTokens - 1);
  EXPECT_EQ(speculation.GuessesByLookup(0.3), 2);
  EXPECT_EQ(speculation.GuessesByLookup(0.05), 0);
  speculation.NoteBatch(500);
  EXPECT_EQ(speculation.GuessesByLookup(0.9), 1);
}

TEST(SpeculationPolicyTest, LookupNeverAddsABlockOfRowsToABatch) {
  const ModelPlan model{.weight_parity_tokens = 256};
  Speculation speculation(model);
  speculation.NoteBatch(128);
  EXPECT_EQ(speculation.GuessesByLookup(1), 0);
  speculation.NoteBatch(118);
  EXPECT_EQ(speculation.GuessesByLookup(1), 7);
  speculation.NoteGuesses(7);
  EXPECT_EQ(speculation.GuessesByLookup(1), 3);
  speculation.NoteGuesses(136);  // The head's guesses may add a block, which has rows to spare too.
  EXPECT_EQ(speculation.GuessesByLookup(1), 7);
}

TEST(SpeculationPolicyTest, ATrialOfABadHeadWaitsForASpareRow) {
  const ModelPlan model{.weight_parity_tokens = 256, .head_guesses = 3};
  Speculation speculation(model);
  for (int batch = 0; batch < 50; ++batch) {
    speculation.NoteBatch(128);
    speculation.NoteStep(/*guessed=*/1, /*right=*/0, /*by_head=*/true);
  }
  EXPECT_EQ(speculation.GuessesByHead(), 0);
  speculation.NoteBatch(127);
  EXPECT_EQ(speculation.GuessesByHead(), 1);
  EXPECT_EQ(speculation.GuessesByHead(), 0);
}

class SpeculationTest : public SchedulerTest {
 protected:
  SpeculationTest() {
    model_count_ = 3;
    limits_.max_unsent_tokens = 1 << 20;
    adjust_ = [this](std::vector<ModelPlan>& models) {
      ModelPlan& model = models[kLanguageModel];
      model = WithPages(model, 1000);
      model.speculation = true;
      model.weight_parity_tokens = 128;
      model.head_guesses = head_guesses_;
    };
  }

  std::shared_ptr<RecordedGeneration> Generate(const GenerateSettings& settings) {
    Append prompt = Next("a", kLanguageModel);
    prompt.readout = Readout::kNone;
    const auto call = rig().Generate(rig().Stage(prompt, Tokens(3)), settings);
    steps_ = std::ssize(RunAll()) - 1;
    return call;
  }

  SchedulerStats::Tokens Counts() {
    return rig().scheduler().CollectStats().tokens[kLanguageModel];
  }

  int head_guesses_ = 0;
  int64_t steps_ = 0;
};

TEST_F(SpeculationTest, ATextThatRepeatsTakesFarFewerStepsAndHasTheSameTokens) {
  const GenerateSettings settings{.max_tokens = 500, .sampling = kRepetitive};
  EXPECT_EQ(Generate(settings)->tokens, DrawTokens(Tokens(3), settings, 500));
  EXPECT_LT(steps_, 250);
  EXPECT_EQ(steps_ + Counts().guessed_right, 500);
  EXPECT_GT(Counts().guessed, Counts().guessed_right);
}

TEST_F(SpeculationTest, TheSessionEndsAtAStopTokenAmongRightGuesses) {
  head_guesses_ = 7;
  rig().backend.head_accuracy_percent = 100;
  const std::vector<SampledToken> tokens = DrawTokens(Tokens(3), {}, 2);
  ASSERT_NE(tokens[0].id, tokens[1].id);
  EXPECT_EQ(Generate({.max_tokens = 100, .stop_ids = {tokens[1].id}})->tokens, tokens);
  EXPECT_EQ(steps_, 1);
  EXPECT_EQ(Describe("a", kLanguageModel).position, Position{5});
  EXPECT_EQ(Describe("a", kLanguageModel).rewindable_tokens, 0);
}

TEST_F(SpeculationTest, AHeadThatIsAlwaysWrongIsSeldomAsked) {
  head_guesses_ = 3;
  rig().backend.head_accuracy_percent = 0;
  Generate({.max_tokens = 900});
  EXPECT_EQ(steps_, 900);
  EXPECT_THAT(Counts().guessed, testing::AllOf(testing::Gt(30), testing::Lt(90)));
}

TEST_F(SpeculationTest, GuessesThatAQuotaHasNoRoomForAreLeftOut) {
  head_guesses_ = 7;
  quotas_[owner_].max_state_bytes = kWordBytes + kPageBytes;
  rig().backend.head_accuracy_percent = 100;
  const auto call = Generate({.max_tokens = 100});
  EXPECT_EQ(ReasonOf(call->answer.value()), Reason::kQuotaExceeded);
  EXPECT_EQ(call->answer->position, Position{kPageTokens});
}

}  // namespace
}  // namespace rondo::test
