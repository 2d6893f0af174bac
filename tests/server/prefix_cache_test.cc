// Where the prefix cache makes entries, and which it keeps. HashBackend checks at every run that
// the pages go with the slot, and Run compares every reply with that of a model with no cache.

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "tests/server/scheduler_fixture.h"

namespace rondo::test {
namespace {

constexpr uint64_t kEndOfMessage = 7;

// Tokens that no text with another `topic` has.
Words Text(int topic, int count) {
  Words tokens = Tokens(count);
  for (uint64_t& token : tokens) token += uint64_t{100'000} * topic;
  return tokens;
}

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Words Turn(int topic, int count) { return Text(topic, count - 1) + Words{kEndOfMessage}; }

class PrefixCacheTest : public SchedulerTest {
 protected:
  // A slot weighs as much as 16 pages, as in a real hybrid.
  static constexpr int64_t kSlot = 16 * kPageBytes;

  PrefixCacheTest() {
    model_count_ = 3;
    limits_.state_pool_bytes = 64 * kSlot;
    limits_.staging_bytes = 1 << 22;
    adjust_ = [](std::vector<ModelPlan>& models) {
      ModelPlan& model = models[kLanguageModel];
      model = WithPages(HashLanguageModel(kSlot, 4096, /*prefill_slots=*/4), 1 << 14);
      model.prefix_cache = true;
      model.special_ids = {kEndOfMessage};
    };
  }

  std::shared_ptr<RecordedGeneration> Submit(const Words& prompt, int64_t max_tokens = 3) {
    const Append header{.session = {.model = kLanguageModel, .owner = owner_},
                        .readout = Readout::kNone};
    return rig().Generate(rig().Stage(header, prompt), {.max_tokens = max_tokens});
  }

  // Returns the tokens that came from the cache.
  int64_t Run(const Words& prompt) {
    const auto call = Submit(prompt);
    jobs_ = RunAll();
    EXPECT_EQ(call->tokens, DrawTokens(prompt, {}, 3));
    return call->answer.value().cached_tokens;
  }

  // Opens sessions until one is refused. Returns how many were opened.
  int Fill() {
    for (int sessions = 0;; ++sessions) {
      const Call call = Send(absl::StrCat(++ids_), 1);
      RunAll();
      if (!Result(call)) continue;
      EXPECT_EQ(Result(call), Reason::kPoolFull);
      return sessions;
    }
  }

  // Commits the prompt as a new session's first append. Returns the tokens that came from the
  // cache.
  int64_t Open(const std::string& id, const Words& prompt) {
    Append first = Next(id, kLanguageModel);
    first.readout = Readout::kNone;
    const Call call = rig().Submit({rig().Stage(first, prompt)});
    RunAll();
    EXPECT_EQ(Result(call), std::nullopt);
    return call->outcomes[0].answer.cached_tokens;
  }

  SchedulerStats CollectStats() { return rig().scheduler().CollectStats(); }

  std::vector<std::string> jobs_;
  int ids_ = 0;
};

TEST_F(PrefixCacheTest, ReportsAHitAsExactlyTheWorkSkipped) {
  for (const int length : {130, 561}) {
    EXPECT_EQ(Run(Text(length, length)), 0);
    EXPECT_EQ(jobs_.front(), absl::StrCat("prefill 2: ", length)) << "entries take no extra pass";
    const int64_t hit = Run(Text(length, length + 10));
    EXPECT_EQ(hit, length / 64 * 64);
    EXPECT_EQ(jobs_.front(), absl::StrCat("prefill 2: ", length + 10 - hit));
  }
  EXPECT_EQ(CollectStats().tokens[kLanguageModel].cache_hits, 128 + 512);
}

TEST_F(PrefixCacheTest, WhatFollowsAHitIsAPrefillHoweverShort) {
  Run(Text(1, 129));
  EXPECT_EQ(Run(Text(1, 129)), 128);
  EXPECT_EQ(jobs_.front(), "prefill 2: 1");
  EXPECT_EQ(Run(Text(1, 128)), 0) << "an entry at its very end is of no use";
}

TEST_F(PrefixCacheTest, AChangedTokenMissesEveryLaterEntryAndAddsOneWherePromptsDiverge) {
  Words prompt = Text(1, 200);
  Run(prompt);
  ++prompt[100];
  EXPECT_EQ(Run(prompt), 0);
  ++prompt[100];
  EXPECT_EQ(Run(prompt), 64);
}

TEST_F(PrefixCacheTest, TheSecondQuestionAlreadyFindsTheSystemPrompt) {
  EXPECT_EQ(Run(Turn(1, 3000) + Turn(2, 500)), 0);
  EXPECT_EQ(Run(Turn(1, 3000) + Turn(3, 500)), 2944);
}

TEST_F(PrefixCacheTest, ResumesFromTheLastSharedMessageWhenATemplateRewritesAReply) {
  Words history;
  for (int turn = 1; turn <= 10; ++turn) history = history + Turn(turn, 200);
  Run(history + Text(20, 150));
  EXPECT_EQ(Run(history + Turn(21, 90) + Turn(22, 100)), 1984);
}

TEST_F(PrefixCacheTest, LeavesEntriesAlongALongPrompt) {
  Run(Text(1, 12'000));
  EXPECT_EQ(Run(Text(1, 9000) + Text(2, 100)), 8192);
}

TEST_F(PrefixCacheTest, WritesAnEntryInABatchWithDecodes) {
  for (int index = 0; index < 8; ++index) Submit(Text(index, 2), /*max_tokens=*/9);
  RunOne();
  Run(Text(9, 200));
  EXPECT_EQ(jobs_.front(), "decode 2: 1 1 1 1 1 1 1 1 200");
  EXPECT_EQ(Run(Text(9, 205)), 192);
}

TEST_F(PrefixCacheTest, PromptsThatArriveTogetherPrefillTheirPrefixOnce) {
  for (int topic = 2; topic < 12; ++topic) Submit(Text(1, 1000) + Text(topic, 100));
  RunAll();
  EXPECT_EQ(CollectStats().tokens[kLanguageModel].cache_hits, 9 * 960);
}

TEST_F(PrefixCacheTest, AFollowerTakesOverFromALeaderThatIsCancelled) {
  const auto leader = Submit(Text(1, 300));
  const auto follower = Submit(Text(1, 300));
  rig().Cancel(*leader);
  RunAll();
  EXPECT_EQ(follower->tokens, DrawTokens(Text(1, 300), {}, 3));
}

TEST_F(PrefixCacheTest, IdentitiesShareNothing) {
  Run(Text(1, 200));
  owner_ = "another";
  EXPECT_EQ(Run(Text(1, 200)), 0);
}

TEST_F(PrefixCacheTest, ServesASessionsFirstAppendUnlessItNeedsAnOutputForEachToken) {
  Run(Tokens(200));
  for (const auto [readout, hit] :
       {std::pair{Readout::kLastLogits, 192}, {Readout::kLogProbabilities, 0}}) {
    Append first = Next(absl::StrCat(hit), kLanguageModel);
    first.readout = readout;
    const Call call = Send(first, 200);
    RunAll();
    uint64_t state = 0;
    EXPECT_EQ(call->outcomes[0].payload->ReadOutput(),
              ReadoutOf(AdvanceHash(state, Tokens(200)), readout));
    EXPECT_EQ(call->outcomes[0].answer.cached_tokens, hit);
  }
}

TEST_F(PrefixCacheTest, ServesASessionThatWasOpenedEmptyButNotAStateImportedAtPositionZero) {
  Run(Tokens(200));
  Send("opened", 0, kLanguageModel);
  rig().SubmitImport({{kLanguageModel, "imported"}, "import"}, /*state=*/0);
  RunAll();
  EXPECT_EQ(Open("opened", Tokens(200)), 192);
  EXPECT_EQ(Open("imported", Tokens(200)), 0);
}

TEST_F(PrefixCacheTest, KeepsTheLatestConversationsAndFreesThePagesOfEvictedEntries) {
  for (int topic = 1; topic <= 60; ++topic) Run(Text(topic, 1025));
  const SchedulerStats stats = CollectStats();
  EXPECT_LT(stats.prefix_cache_entries, 30);
  EXPECT_EQ(stats.prefix_cache_device_bytes, stats.prefix_cache_entries * 2 * kSlot);
  for (int topic = 60; topic > 45; --topic) EXPECT_EQ(Run(Text(topic, 1030)), 1024);
}

TEST_F(PrefixCacheTest, KeepsWhatSavesMoreWorkForItsBytes) {
  Run(Text(1, 2049));
  for (int topic = 2; topic < 100; ++topic) Run(Text(topic, 65));
  EXPECT_EQ(Run(Text(1, 2049)), 2048);
  EXPECT_EQ(Run(Text(2, 65)), 0);
}

TEST_F(PrefixCacheTest, MovesEntriesToHostMemoryAndBringsThemBack) {
  limits_.prefix_cache_host_bytes = 64 * kSlot;
  for (int topic = 1; topic <= 60; ++topic) Run(Text(topic, 1025));
  EXPECT_GT(CollectStats().prefix_cache_host_bytes, 0);
  EXPECT_EQ(Run(Text(10, 1030)), 1024);
  EXPECT_EQ(jobs_.front(), "import 2: 2");
  EXPECT_EQ(Run(Text(10, 1040)), 1024);
  EXPECT_THAT(jobs_, testing::Not(testing::Contains("import 2: 2")));
}

TEST_F(PrefixCacheTest, GivesAllItsRoomToSessions) {
  const int without_entries = Fill();
  ASSERT_GT(without_entries, 0);
  rig().Restart(/*after_clean_stop=*/true, Epoch{1});
  for (int topic = 1; topic <= 60; ++topic) Run(Text(topic, 1025));
  ASSERT_GT(CollectStats().prefix_cache_device_bytes, 0);
  EXPECT_EQ(Fill(), without_entries);
  EXPECT_EQ(CollectStats().prefix_cache_device_bytes, 0);
}

// With a host tier, the pool keeps room to restore a session that shares its pages with another.
TEST_F(PrefixCacheTest, AHitLeavesAsMuchRoomAsAMiss) {
  limits_.host_tier_bytes = 4 * kSlot;
  restore_slots_ = kMinRestoreSlots;
  ASSERT_EQ(Open("miss", Text(1, 1025)), 0);
  const int beside_a_miss = Fill();

  rig().Restart(/*after_clean_stop=*/true, Epoch{1});
  Run(Text(1, 1025));
  ASSERT_EQ(Open("hit", Text(1, 1025)), 1024);
  EXPECT_EQ(Fill(), beside_a_miss);

  rig().Restart(/*after_clean_stop=*/true, Epoch{1});
  Open("closed", Text(1, 1025));
  ASSERT_EQ(Open("hit", Text(1, 1025)), 1024);
  rig().Ask(rondo::Close{{kLanguageModel, "closed"}});
  EXPECT_EQ(Fill(), beside_a_miss);
}

// The pool is full but for the slot of an entry, which a prefill on lane 1 is writing.
class EntryInUseTest : public PrefixCacheTest {
 protected:
  void SetUp() override {
    limits_.idle_timeout.reset();
    Submit(Text(1, 1025), /*max_tokens=*/1);
    ASSERT_EQ(Start(1), "prefill 2: 1025");
    do {
      waiting_ = Send(absl::StrCat(++ids_), 1);
      RunAll();
    } while (waiting_->answered && !Result(waiting_));
    ASSERT_FALSE(waiting_->answered);
  }

  void FinishThePrefill() {
    rig().Finish(1);
    RunUntilIdle();
  }

  Call waiting_;  // The opening of session `ids_`.
};

TEST_F(EntryInUseTest, DelaysNewSessionsAndLeavesRoomForAsManyAsWithoutIt) {
  const Call next = Send(absl::StrCat(ids_), 5);
  const auto fork = Fork("1", "child");
  const auto import = rig().SubmitImport({{0, "imported"}, "import"}, /*state=*/0);
  EXPECT_THAT(RunAll(), testing::IsEmpty());
  FinishThePrefill();
  EXPECT_EQ(Result(waiting_), std::nullopt);
  EXPECT_EQ(next->outcomes[0].answer.position, Position{6});
  EXPECT_EQ(ReasonOf(fork->answer.value()), std::nullopt);
  EXPECT_EQ(ReasonOf(import->answer.value()), std::nullopt);

  Fill();
  const int64_t sessions = CollectStats().sessions[0];
  rig().Restart(/*after_clean_stop=*/true, Epoch{1});
  EXPECT_EQ(Fill(), sessions);
}

TEST_F(EntryInUseTest, ASessionThatWaitsCanBeCancelled) {
  rig().Cancel(*waiting_);
  EXPECT_EQ(Result(waiting_), Reason::kCancelled);
  EXPECT_EQ(ReasonOf(Describe(absl::StrCat(ids_))), Reason::kUnknownSession);
  FinishThePrefill();
  EXPECT_GT(Fill(), 0);
}

TEST_F(EntryInUseTest, ThoseForWhomTheEntryLeavesNoRoomExpireStaleSessionsOrAreRefused) {
  rig().now += kStaleAfter;
  for (int id = 2; id < ids_; ++id) {
    Send(absl::StrCat(id), 1);
    RunAll();
  }
  constexpr int kTooMany = 4 * kSlot / kSlotBytes;
  Call last;
  for (int index = 0; index < kTooMany; ++index) last = Send(absl::StrCat(++ids_), 1);
  EXPECT_FALSE(last->answered);
  EXPECT_EQ(ReasonOf(Describe("1")), std::nullopt);
  FinishThePrefill();
  EXPECT_EQ(ReasonOf(Describe("1")), Reason::kSessionExpired);
  EXPECT_EQ(Result(last), Reason::kPoolFull);
  EXPECT_EQ(ReasonOf(Describe(absl::StrCat(ids_))), Reason::kUnknownSession);
}

// Each prompt ends with three tokens that open the reply's reasoning. The chat template drops those
// from the history, so no prompt is a prefix of the next.
TEST_F(PrefixCacheTest, AgentsComputeLittleOfWhatEarlierPromptsShare) {
  limits_.state_pool_bytes = 1024 * kSlot;
  limits_.staging_bytes = 1 << 24;
  constexpr int kAgents = 64;
  std::vector<Words> histories(kAgents, Turn(1, 4000));
  int64_t shared = -4000;  // The very first prompt shares nothing.
  for (int turn = 0, topic = 1; turn < 20; ++turn) {
    for (Words& history : histories) {
      shared += std::ssize(history);
      if (turn > 0) history = history + Turn(++topic, 150);
      history = history + Turn(++topic, 100);
      Submit(history + Text(0, 3), /*max_tokens=*/1);
    }
    RunAll();
  }
  EXPECT_GT(CollectStats().tokens[kLanguageModel].cache_hits, shared * 99 / 100);
}

}  // namespace
}  // namespace rondo::test
