// Generations without a session, which SessionlessBudget names "calls".

#include <memory>
#include <vector>

#include "gmock/gmock.h"
#include "server/core/state/sessionless_budget.h"
#include "tests/server/scheduler_fixture.h"

namespace rondo::test {
namespace {

class SessionlessTest : public SchedulerTest {
 protected:
  SessionlessTest() {
    model_count_ = 3;
    limits_.max_unsent_tokens = 1 << 20;
    adjust_ = [](std::vector<ModelPlan>& models) {
      models[kLanguageModel] = WithPages(models[kLanguageModel], 1 << 14);
    };
  }

  std::shared_ptr<RecordedGeneration> Submit(int prompt_tokens, int64_t max_tokens) {
    const Append header{.session = {.model = kLanguageModel, .owner = owner_},
                        .readout = Readout::kNone};
    return rig().Generate(rig().Stage(header, Tokens(prompt_tokens)), {.max_tokens = max_tokens});
  }
};

TEST_F(SessionlessTest, ReportsEachTokenAsItIsDrawnAndLeavesNothingBehind) {
  has_disk_ = true;
  restore_slots_ = kMinRestoreSlots;
  limits_.save_interval = absl::Milliseconds(1);
  const auto call = Submit(20, 2);
  EXPECT_EQ(RunOne(), "prefill 2: 20");
  EXPECT_THAT(call->tokens, testing::SizeIs(1));
  EXPECT_THAT(rig().scheduler().List({.limit = 1}).sessions, testing::IsEmpty());
  rig().scheduler().Tick(rig().now += absl::Minutes(1));
  EXPECT_THAT(RunAll(), testing::ElementsAre("decode 2: 1"));
  EXPECT_EQ(call->tokens, DrawTokens(Tokens(20), {}, 2));

  EXPECT_EQ(rig().StartDiskJobs(), 0);
  EXPECT_THAT(rig().scheduler().TakeTombstones(), testing::IsEmpty());
  EXPECT_THAT(rig().scheduler().CollectStats().tiers, testing::Each(testing::FieldsAre(0, 0, 0)));
}

TEST_F(SessionlessTest, CallsWaitForRoomInsteadOfBeingRefused) {
  std::vector<std::shared_ptr<RecordedGeneration>> calls(40);
  for (auto& call : calls) call = Submit(70, 100);
  RunAll();
  for (const auto& call : calls) EXPECT_EQ(call->tokens, DrawTokens(Tokens(70), {}, 100));
}

TEST_F(SessionlessTest, OneIdentitysFloodNeitherShutsOutNorStarvesAnother) {
  limits_.max_queued_appends = 100;
  limits_.staging_bytes = 1 << 20;
  std::vector<std::shared_ptr<RecordedGeneration>> flood(100);
  for (auto& call : flood) call = Submit(500, 2);
  EXPECT_EQ(ReasonOf(flood.back()->answer.value()), Reason::kOverloaded);

  owner_ = "another";
  const auto call = Submit(500, 2);
  while (!call->answer) ASSERT_NE(RunOne(), "nothing");
  EXPECT_EQ(call->finish, FinishReason::kLength);
  EXPECT_FALSE(flood[10]->answer);
}

TEST_F(SessionlessTest, CallsThatTogetherOutgrowThePoolAllFinish) {
  constexpr int64_t kTokens = SessionlessBudget::kPromisedTokens * 3 / 2;
  limits_.state_pool_bytes = 4 * kTokens * kWordBytes;
  std::vector<std::shared_ptr<RecordedGeneration>> calls(5);
  for (auto& call : calls) call = Submit(1, kTokens);
  EXPECT_EQ(RunOne(), "decode 2: 1 1 1 1 1");
  RunAll();
  for (const auto& call : calls) EXPECT_EQ(call->finish, FinishReason::kLength);
}

TEST_F(SessionlessTest, IdleSessionsMoveToTheDiskToMakeRoomForACall) {
  has_disk_ = true;
  restore_slots_ = kMinRestoreSlots;
  for (int index = 0; index < 64; ++index) {
    Send(absl::StrCat(index), 1);
    RunUntilIdle();
  }
  const int64_t on_disk = UseOf(Tier::kDisk).sessions;
  const auto call = Submit(200, 5);
  RunUntilIdle();
  EXPECT_GT(UseOf(Tier::kDisk).sessions, on_disk);
  EXPECT_EQ(call->finish, FinishReason::kLength);
}

TEST_F(SessionlessTest, ACallIsRefusedIfSessionsThatCannotMoveFillThePool) {
  for (int index = 0; index < 64; ++index) Send(absl::StrCat(index), 1);
  RunAll();
  EXPECT_EQ(ReasonOf(Submit(1, 1)->answer.value()), Reason::kPoolFull);
}

TEST_F(SessionlessTest, ACallCountsAgainstItsIdentitysQuotaWhileItRuns) {
  owner_ = "guest";
  quotas_[owner_].max_sessions = 1;
  Submit(1, 1);
  EXPECT_EQ(ReasonOf(Submit(1, 1)->answer.value()), Reason::kQuotaExceeded);
  RunAll();
  EXPECT_FALSE(Submit(1, 1)->answer);
}

}  // namespace
}  // namespace rondo::test
