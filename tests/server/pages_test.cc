// Models with a paged KV cache: the policies and counts that the simulation cannot judge.

#include <cstdint>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "server/core/state/state_store.h"
#include "tests/server/scheduler_fixture.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Its one model is a language model whose slots are the size of its pages.
class PagesTest : public SchedulerTest {
 protected:
  PagesTest() {
    spares_ = 1;
    limits_.transfer_bytes = 8 * kPageBytes;
    adjust_ = [this](std::vector<ModelPlan>& models) { models = {model_}; };
    SetRoom(/*device=*/100, /*host=*/0);
  }

  // In slots or pages, beyond the spare slots.
  void SetRoom(int device, int host) {
    restore_slots_ = host > 0 || has_disk_ ? kMinRestoreSlots : 0;
    limits_.state_pool_bytes = (device + spares_ + restore_slots_) * kPageBytes;
    limits_.host_tier_bytes = host * kPageBytes;
  }

  std::optional<Reason> Grow(const std::string& id, int tokens) {
    rig().now += absl::Milliseconds(1);
    const Call call = Send(id, tokens);
    RunUntilIdle();
    return Result(call);
  }

  std::shared_ptr<RecordedGeneration> Generate(const std::string& id, int prompt, int max_tokens) {
    Append append = Next(id);
    append.readout = Readout::kNone;
    return rig().Generate(rig().Stage(append, Tokens(prompt)), {.max_tokens = max_tokens});
  }

  int64_t DevicePages() { return UseOf(Tier::kDevice).pages; }

  ModelPlan model_ = WithPages(HashLanguageModel(kPageBytes, kSlice, 1), int64_t{16} * kPageTokens);
};

TEST_F(PagesTest, AForkSharesTheSealedPagesUntilTheLastHolderHasGone) {
  Grow("parent", 10 * kPageTokens + 5);
  Fork("parent", "child");
  RunUntilIdle();
  EXPECT_EQ(DevicePages(), 12);
  EXPECT_EQ(rig().scheduler().CollectStats().shared_pages, 10);
  Close("parent");
  EXPECT_EQ(Grow("child", 1), std::nullopt);
  EXPECT_EQ(DevicePages(), 11);
  Close("child");
  EXPECT_EQ(DevicePages(), 0);
}

TEST_F(PagesTest, ForksOfALongPromptTakeRoomOnlyForWhatTheyDoNotShare) {
  SetRoom(/*device=*/11 + 20, /*host=*/0);
  Grow("parent", 10 * kPageTokens);
  for (int child = 0; child < 20; ++child) {
    const auto forked = Fork("parent", absl::StrCat(child));
    RunUntilIdle();
    ASSERT_EQ(ReasonOf(forked->answer.value()), std::nullopt) << child;
  }
}

TEST_F(PagesTest, ForksThatFillThePoolAreOffloadedAndRestored) {
  SetRoom(/*device=*/30, /*host=*/200);
  Grow("parent", 8 * kPageTokens);
  for (int child = 0; child < 20; ++child) {
    Fork("parent", absl::StrCat(child));
    ASSERT_EQ(Grow(absl::StrCat(child), 1), std::nullopt) << child;
  }
  EXPECT_GT(UseOf(Tier::kHost).sessions, 0);
  for (int child = 0; child < 20; ++child) EXPECT_EQ(Grow(absl::StrCat(child), 1), std::nullopt);
}

// HashBackend::Start checks the alignment of each page.
TEST_F(PagesTest, StayAlignedInAPoolOfAnySize) {
  SetRoom(/*device=*/8, /*host=*/40);
  limits_.state_pool_bytes += 192;
  limits_.host_tier_bytes += 1;
  for (int round = 0; round < 2; ++round) {
    for (int id = 0; id < 6; ++id) ASSERT_EQ(Grow(absl::StrCat(id), kPageTokens), std::nullopt);
  }
  EXPECT_GT(DevicePages(), 0);
}

TEST_F(PagesTest, ARewindFreesThePageThatOnlyItsDraftHad) {
  Grow("a", kPageTokens - 1);
  SendDraft("a", 4);
  RunUntilIdle();
  EXPECT_EQ(DevicePages(), 2);
  Send(Rewinding("a", 3), 0);
  EXPECT_EQ(DevicePages(), 1);
}

TEST_F(PagesTest, ManyShortSessionsAndAFewLongOnesBothFillThePool) {
  SetRoom(/*device=*/16, /*host=*/0);
  for (int round = 0; round < 2; ++round) {
    for (int id = 0; id < 8; ++id) ASSERT_EQ(Grow(absl::StrCat(id), 1), std::nullopt);
    EXPECT_EQ(Grow("one more", 1), Reason::kPoolFull);
    for (int id = 0; id < 8; ++id) Close(absl::StrCat(id));
    ASSERT_EQ(Grow("long", 15 * kPageTokens), std::nullopt);
    Close("long");
  }
}

TEST_F(PagesTest, AnAppendWithNoRoomIsRefusedAtOnceAndChangesNothing) {
  SetRoom(/*device=*/4, /*host=*/0);
  Grow("a", 100);
  const Call refused = Send("a", 100);
  EXPECT_EQ(Result(refused), Reason::kPoolFull);
  EXPECT_THAT(Message(refused), HasSubstr("200 tokens in session 'a': state_pool_bytes is"));
  EXPECT_EQ(DevicePages(), 2);
  EXPECT_EQ(Grow("a", 92), std::nullopt);
}

TEST_F(PagesTest, TheContextLimitRefusesAppendsAndImportsAndEndsGenerations) {
  model_.max_context_tokens = 100;
  Grow("a", 90);
  const Call refused = Send("a", 11);
  EXPECT_EQ(Result(refused), Reason::kContextFull);
  EXPECT_THAT(Message(refused),
              HasSubstr("101 tokens, but this model's max_context_tokens is 100"));

  const auto generation = Generate("a", /*prompt=*/7, /*max_tokens=*/50);
  RunUntilIdle();
  EXPECT_EQ(generation->finish, FinishReason::kContextFull);
  EXPECT_EQ(generation->tokens.size(), 3);
  EXPECT_EQ(ReasonOf(Generate("a", 0, 1)->answer.value()), Reason::kContextFull);

  const auto imported = rig().SubmitImport(
      {.session = {0, "b"}, .request_id = "import", .position = Position{101}, .pages = {0, 2}}, 1);
  EXPECT_EQ(ReasonOf(imported->answer.value()), Reason::kContextFull);
}

TEST_F(PagesTest, GenerationsThatOutgrowTheDeviceTakeTurns) {
  SetRoom(/*device=*/9, /*host=*/30);
  limits_.max_unsent_tokens = 1000;
  const std::vector generations = {Generate("a", 1, 400), Generate("b", 1, 400),
                                   Generate("c", 1, 400)};
  bool took_turns = false;  // All three passed five pages, which cannot fit, before any ended.
  while (RunOne() != "nothing") {
    rig().now += StateStore::kTimeSlice / 20;
    const auto lengths = {generations[0]->tokens.size(), generations[1]->tokens.size(),
                          generations[2]->tokens.size()};
    took_turns |= std::min(lengths) > size_t{5} * kPageTokens && std::max(lengths) < 400;
  }
  EXPECT_TRUE(took_turns);
  for (const auto& generation : generations) {
    EXPECT_EQ(ReasonOf(generation->answer.value()), std::nullopt) << generation->tokens.size();
  }
}

TEST_F(PagesTest, ALongSessionEvictsShortOnesThoughItIsTooLongToBeEvictedItself) {
  SetRoom(/*device=*/16, /*host=*/6);
  for (int id = 0; id < 4; ++id) Grow(absl::StrCat(id), 1);
  EXPECT_EQ(Grow("long", 10 * kPageTokens), std::nullopt);
  EXPECT_GT(UseOf(Tier::kHost).sessions, 0);
  for (int id = 0; id < 4; ++id) EXPECT_EQ(Grow(absl::StrCat(id), 1), std::nullopt);
  EXPECT_EQ(Describe("long").tier, Tier::kDevice);
}

TEST_F(PagesTest, ASaveWritesOnlyTheNewPagesAndHoldsItsSessionOnlyForTheFirstCopy) {
  has_disk_ = true;
  limits_.save_interval = absl::Seconds(1);
  SetRoom(/*device=*/100, /*host=*/0);
  Grow("a", 5 * kPageTokens + 1);
  rig().scheduler().Tick(rig().now += limits_.save_interval);
  Send("a", 1);
  EXPECT_THAT(RunAll(), ElementsAre("export 0: 1", "decode 0: 1"));
  RunUntilIdle();
  EXPECT_EQ(std::exchange(rig().disk.pages_written, 0), 6);

  StopAndRestart();
  EXPECT_EQ(std::exchange(rig().disk.pages_written, 0), 1) << "the tail";
  Grow("a", kPageTokens);
  StopAndRestart();
  EXPECT_EQ(rig().disk.pages_written, 2) << "a page that has been sealed since, and the tail";
}

TEST_F(PagesTest, AQuotaOfBytesCountsPages) {
  quotas_[""].max_state_bytes = 2 * kWordBytes + 3 * kPageBytes;
  Grow("a", 2 * kPageTokens);
  EXPECT_EQ(ReasonOf(Fork("a", "b")->answer.value()), Reason::kQuotaExceeded);
  EXPECT_EQ(Grow("a", kPageTokens + 1), Reason::kQuotaExceeded);
  const auto generation = Generate("a", /*prompt=*/60, /*max_tokens=*/10);
  RunUntilIdle();
  EXPECT_EQ(ReasonOf(generation->answer.value()), Reason::kQuotaExceeded);
  EXPECT_EQ(generation->tokens.size(), 4);
  Close("a");
  EXPECT_EQ(Grow("b", 3 * kPageTokens), std::nullopt);
}

TEST_F(PagesTest, ASliceIsLongWhenAloneAndShortensWithItsContextBesideDecodes) {
  model_.slice_tokens = int64_t{4} * kSlice;
  model_.lone_slice_tokens = int64_t{8} * kSlice;
  model_.attention_parity_tokens = 4 * kSlice;
  Grow("decoding", 1);
  Send("long", 15 * kSlice);
  EXPECT_EQ(RunOne(), "prefill 0: 512");
  Send("decoding", 1);
  EXPECT_EQ(RunOne(), "decode 0: 1 128");
}

}  // namespace
}  // namespace rondo::test
