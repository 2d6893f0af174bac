// When a batch of steps starts before the previous one has ended. The simulation covers it too.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "server/core/sessions/draw_rules.h"
#include "tests/server/scheduler_fixture.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;

class RunAheadTest : public SchedulerTest {
 protected:
  static constexpr int kPrompt = 3;

  RunAheadTest() {
    model_count_ = 3;
    limits_.max_unsent_tokens = 1000;
    limits_.transfer_bytes = 4 * kPageBytes;
    adjust_ = [this](std::vector<ModelPlan>& models) {
      ModelPlan& model = models[kLanguageModel] = WithPages(models[kLanguageModel], 1000);
      model.speculation = speculation_;
      model.weight_parity_tokens = 128;
    };
  }

  // With an empty id it has no session.
  std::shared_ptr<RecordedGeneration> Generate(const std::string& id, GenerateSettings settings) {
    Append prompt = id.empty() ? Append{.session = {kLanguageModel}} : Next(id, kLanguageModel);
    prompt.readout = Readout::kNone;
    return rig().Generate(rig().Stage(prompt, Tokens(kPrompt)), std::move(settings));
  }

  // Ends the batch that is running, as an engine would: it first starts the next ahead if it can.
  // Returns how many runs that has.
  size_t Advance() {
    if (!rig().scheduler().lane_busy(lane_)) rig().Start(lane_);
    const std::optional<Job> ahead = rig().StartAhead(1 - lane_);
    rig().Finish(std::exchange(lane_, 1 - lane_));
    return ahead ? std::get<BatchJob>(*ahead).runs.size() : 0;
  }

  std::vector<size_t> AdvanceToTheEnd() {
    std::vector<size_t> runs_ahead;
    while (!rig().scheduler().idle()) runs_ahead.push_back(Advance());
    return runs_ahead;
  }

  bool speculation_ = false;

 private:
  int lane_ = 0;
};

TEST_F(RunAheadTest, EveryStepAfterTheFirstRunsAheadAndNoneFollowsTheLast) {
  const auto in_session = Generate("a", {.max_tokens = 5});
  const auto without = Generate("", {.max_tokens = 4});
  EXPECT_THAT(AdvanceToTheEnd(), ElementsAre(0, 2, 2, 1, 1, 0));
  EXPECT_EQ(in_session->tokens, DrawTokens(Tokens(kPrompt), {}, 5));
  EXPECT_EQ(without->tokens, DrawTokens(Tokens(kPrompt), {}, 4));
}

TEST_F(RunAheadTest, TakesNewPagesWithoutAPause) {
  constexpr int kTokens = 3 * kPageTokens;
  const auto call = Generate("a", {.max_tokens = kTokens});
  EXPECT_EQ(std::ranges::count(AdvanceToTheEnd(), 1), kTokens - 1);
  EXPECT_EQ(call->tokens, DrawTokens(Tokens(kPrompt), {}, kTokens));
  EXPECT_EQ(UseOf(Tier::kDevice).pages, 4);
}

TEST_F(RunAheadTest, TakesNoPageBeyondAQuota) {
  owner_ = "guest";
  quotas_[owner_].max_state_bytes = 2 * kSlotBytes + kPageBytes;
  const auto call = Generate("a", {.max_tokens = 100});
  AdvanceToTheEnd();
  EXPECT_EQ(ReasonOf(call->answer.value()), Reason::kQuotaExceeded);
  EXPECT_EQ(call->answer.value().position, Position{kPageTokens});
}

TEST_F(RunAheadTest, WaitsForAFleetToAllowANewPage) {
  has_disk_ = in_fleet_ = true;
  owner_ = "guest";
  quotas_[owner_].max_state_bytes = 1 << 20;
  const auto call = Generate("a", {.max_tokens = 100});
  const SessionKey key{kLanguageModel, "a", owner_};
  Scheduler& scheduler = rig().scheduler();
  const auto answer_growth = [&](bool granted) {
    scheduler.FinishGrowth(key, scheduler.TakeFleetJobs().back().grant, granted, rig().now);
  };
  ASSERT_EQ(scheduler.TakeFleetJobs().at(0).kind, FleetJob::Kind::kClaim);
  scheduler.FinishClaim(key, Claimed{}, rig().now);
  answer_growth(true);
  Advance();
  for (int length = kPrompt + 1; length < kPageTokens; ++length) ASSERT_EQ(Advance(), 1);
  ASSERT_EQ(Advance(), 0);
  answer_growth(false);
  EXPECT_EQ(ReasonOf(call->answer.value()), Reason::kQuotaExceeded);
  EXPECT_EQ(call->answer.value().position, Position{kPageTokens});
}

TEST_F(RunAheadTest, ACallWithoutASessionEndsAtItsStopTokenThoughAStepStillRuns) {
  const std::vector<SampledToken> tokens = DrawTokens(Tokens(kPrompt), {}, 2);
  const auto call = Generate("", {.max_tokens = 100, .stop_ids = {tokens[1].id}});
  Advance();
  EXPECT_EQ(Advance(), 1);
  EXPECT_EQ(call->finish, FinishReason::kStop);
  EXPECT_THAT(AdvanceToTheEnd(), ElementsAre(0));
  EXPECT_EQ(call->tokens, tokens);
  EXPECT_EQ(UseOf(Tier::kDevice).bytes, 0);
}

TEST_F(RunAheadTest, AFailedDrawLeavesTheSessionAtTheTokensReported) {
  rig().backend.failing_position = kPrompt + 2;
  const auto call = Generate("a", {.max_tokens = 100});
  EXPECT_THAT(AdvanceToTheEnd(), ElementsAre(0, 1, 1, 0));
  EXPECT_EQ(ReasonOf(call->answer.value()), Reason::kNotFinite);
  EXPECT_EQ(call->answer.value().position, Position{kPrompt + 2});

  Words consumed = Tokens(kPrompt);
  for (const SampledToken& token : call->tokens) consumed.push_back(token.id);
  uint64_t state = 0;
  AdvanceHash(state, consumed);
  const auto exported = rig().SubmitExport({kLanguageModel, "a"});
  RunAll();
  EXPECT_EQ(exported->state, state);
}

TEST_F(RunAheadTest, PausesForANewRequestAnExportOrACancellation) {
  const auto call = Generate("a", {.max_tokens = 100});
  Advance();
  EXPECT_EQ(Advance(), 1);

  Generate("b", {.max_tokens = 100});
  EXPECT_THAT((std::vector{Advance(), Advance(), Advance()}), ElementsAre(0, 0, 2));

  rig().Cancel(*call);
  EXPECT_EQ(Advance(), 0);
  EXPECT_EQ(ReasonOf(call->answer.value()), Reason::kCancelled);

  EXPECT_EQ(Advance(), 1);
  const auto exported = rig().SubmitExport({kLanguageModel, "b"});
  EXPECT_EQ(Advance(), 0);
  Advance();
  EXPECT_TRUE(exported->answer);
}

TEST_F(RunAheadTest, PausesForASaveThatIsDue) {
  has_disk_ = true;
  limits_.save_interval = absl::Seconds(1);
  Generate("a", {.max_tokens = 100});
  Advance();
  EXPECT_EQ(Advance(), 1);
  rig().scheduler().Tick(rig().now += limits_.save_interval);
  EXPECT_EQ(Advance(), 0);
  EXPECT_EQ(RunOne(), "export 2: 1");
}

TEST_F(RunAheadTest, ASlowClientGetsNoMoreTokensThanItsLimit) {
  limits_.max_unsent_tokens = 4;
  const auto call = Generate("a", {.max_tokens = 100});
  EXPECT_THAT(AdvanceToTheEnd(), ElementsAre(0, 1, 1, 1, 0));
  EXPECT_THAT(call->tokens, testing::SizeIs(4));
}

TEST_F(RunAheadTest, AClientThatFallsBehindHoldsTheWholeBatchBackOnce) {
  limits_.max_unsent_tokens = 3;
  Generate("slow", {.max_tokens = 100});
  const auto quick = Generate("quick", {.max_tokens = 100});
  std::vector<size_t> runs_ahead(6);
  for (size_t& runs : runs_ahead) {
    runs = Advance();
    rig().Acknowledge(*quick);
  }
  EXPECT_THAT(runs_ahead, ElementsAre(0, 2, 2, 0, 1, 1));
}

TEST(DrawRulesTest, TheDrawAfterTheNextMayStopOnceItMakesUpMinTokens) {
  DrawRules rules({.max_tokens = 9, .min_tokens = 2, .stop_ids = {0}});
  EXPECT_EQ(rules.AfterNext().banned_draws, 1);
  rules.Add(1);
  EXPECT_EQ(rules.Next({}).banned_draws, 1);
  EXPECT_EQ(rules.AfterNext().banned_draws, 0);
}

TEST_F(RunAheadTest, GivesWayToGuessesOnceTheTextRepeats) {
  speculation_ = true;
  const GenerateSettings settings{.max_tokens = 200, .sampling = kRepetitive};
  const auto call = Generate("a", settings);
  const std::vector<size_t> batches = AdvanceToTheEnd();
  EXPECT_EQ(call->tokens, DrawTokens(Tokens(kPrompt), settings, 200));
  EXPECT_GE(std::ranges::count(batches, 1), kVocabulary);
  EXPECT_LT(batches.size(), 100);
}

}  // namespace
}  // namespace rondo::test
