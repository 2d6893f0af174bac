// The rules that the simulation cannot judge: limits, timing, and which work goes first.

#include <limits>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "server/core/scheduling/batcher.h"
#include "tests/server/scheduler_fixture.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST_F(SchedulerTest, BatchesWhoeverIsWaitingWithOneRunForEachSession) {
  Send("a", 1);
  Send("a", 2);
  Send("b", 8);
  Send("c", 0);
  EXPECT_THAT(RunAll(), ElementsAre("decode 0: 1 8 0", "decode 0: 2"));
}

TEST_F(SchedulerTest, AnAppendWithAnImplicitPositionQueuesLastAndCachesNoReply) {
  Send("a", 3);
  const Call call = Send({.session = {0, "a"}, .implicit_position = true, .request_id = "new"}, 2);
  RunOne();
  const int64_t cached = rig().scheduler().CollectStats().reply_cache_bytes;
  RunOne();
  EXPECT_EQ(Result(call), std::nullopt);
  EXPECT_EQ(Describe("a").position, Position{5});
  EXPECT_EQ(rig().scheduler().CollectStats().reply_cache_bytes, cached);
}

TEST_F(SchedulerTest, ACloseWithASuccessorTakesEffectOnlyIfThatIsNoRetryAndCanRun) {
  limits_.max_queued_appends = 1;
  const auto close_for = [&](const Append& successor) {
    const auto close =
        rig().Ask(rondo::Close{.session = successor.session, .successor = successor});
    return ReasonOf(close->answer.value());
  };
  const Append first = Next("a");
  Append second = Next("a");
  EXPECT_EQ(close_for(first), std::nullopt);
  Send(first, 1);
  EXPECT_EQ(close_for(second), Reason::kOverloaded);
  RunAll();
  second.refusal = Refuse(Reason::kBadValue, "NaN");
  EXPECT_EQ(close_for(second), Reason::kBadValue);
  EXPECT_EQ(close_for(first), std::nullopt);
  EXPECT_EQ(Describe("a").position, Position{1});

  second.refusal.reset();
  EXPECT_EQ(close_for(second), std::nullopt);
  Send(second, 2);
  RunAll();
  EXPECT_EQ(close_for(first), std::nullopt);
  EXPECT_EQ(Describe("a").position, Position{2});
}

TEST(QuoteTest, KeepsWholeCharactersAndEscapesControls) {
  EXPECT_EQ(Quote("Zoë\n状態"), "'Zoë\\n状態'");
  EXPECT_EQ(Quote(std::string(79, 'a') + "状態"), "'" + std::string(79, 'a') + "...'");
}

TEST_F(SchedulerTest, DecodeGoesFirstAndRunsBetweenTheSlicesOfAPrefill) {
  Send("long", 2 * kSlice + 3);
  Send("a", 1);
  EXPECT_EQ(RunOne(), "decode 0: 1");
  EXPECT_EQ(RunOne(), "prefill 0: 64");
  Send("a", 1);
  EXPECT_THAT(RunAll(), ElementsAre("decode 0: 1", "prefill 0: 64", "prefill 0: 3"));
}

TEST_F(SchedulerTest, EndlessDecodeCannotStarvePrefill) {
  Send("long", 2 * kSlice);
  for (int slice = 0; slice < 2; ++slice) {
    for (int step = 0; step <= Batcher::kMaxOvertakes; ++step) Send("a", 1);
    for (int step = 0; step < Batcher::kMaxOvertakes; ++step) EXPECT_EQ(RunOne(), "decode 0: 1");
    EXPECT_EQ(RunOne(), "prefill 0: 64");
  }
}

TEST_F(SchedulerTest, PrefillLeavesALaneToDecode) {
  limits_.lanes = 3;
  limits_.max_batch_sessions = 1;
  for (const char* id : {"a", "b", "c"}) Send(id, 10);
  EXPECT_EQ(Start(0), "prefill 0: 10");
  EXPECT_EQ(Start(1), "prefill 0: 10");
  EXPECT_EQ(Start(2), "nothing");
  Send("d", 1);
  EXPECT_EQ(Start(2), "decode 0: 1");
}

TEST_F(SchedulerTest, ModelsTakeTurns) {
  limits_.max_batch_sessions = 2;
  for (const char* id : {"a", "b", "c", "d", "e"}) Send(id, 1, /*model=*/0);
  Send("a", 2, /*model=*/1);
  EXPECT_THAT(RunAll(),
              ElementsAre("decode 0: 1 1", "decode 1: 2", "decode 0: 1 1", "decode 0: 1"));
}

TEST_F(SchedulerTest, PrefillsTakeTurnsAndNoSliceIsCutToFitABatch) {
  limits_.max_batch_bytes = 2 * kWordBytes * 90;
  Send("long", 2 * kSlice + 1);
  Send("short", 30);
  EXPECT_THAT(RunAll(),
              ElementsAre("prefill 0: 64", "prefill 0: 30", "prefill 0: 64", "prefill 0: 1"));
}

TEST_F(SchedulerTest, AnAppendThatTheDeviceSplitsRunsWholeOrIsRefused) {
  limits_.max_batch_bytes = 2 * kWordBytes * kUnsliced;
  Send("shorter", kSlice + 1, /*model=*/1);
  EXPECT_THAT(RunAll(), ElementsAre("prefill 1: 64", "prefill 1: 1"));
  Send("whole", kUnsliced, /*model=*/1);
  const Call refused = Send("longer", kUnsliced + 1, /*model=*/1);
  EXPECT_EQ(Result(refused), Reason::kTooLarge);
  EXPECT_THAT(Message(refused), HasSubstr("max_batch_bytes"));
  EXPECT_THAT(RunAll(), ElementsAre("prefill 1: 256"));
}

TEST_F(SchedulerTest, PrefillsQueueForASpareSlotEvenInAFullPool) {
  spares_ = 1;
  limits_.state_pool_bytes = 4 * kSlotBytes;
  Send("a", kSlice + 1);
  Send("b", 10);
  const Call refused = Send("c", 1);
  EXPECT_EQ(Result(refused), Reason::kPoolFull);
  EXPECT_THAT(Message(refused), HasSubstr("state_pool_bytes"));
  EXPECT_THAT(RunAll(), ElementsAre("prefill 0: 64", "prefill 0: 1", "prefill 0: 10"));
}

TEST_F(SchedulerTest, ASessionClosedInFlightKeepsItsSlotUntilTheJobEnds) {
  spares_ = 1;
  limits_.state_pool_bytes = 3 * kSlotBytes;
  const Call running = Send("a", 1);
  Start(0);
  Close("a");
  EXPECT_EQ(Result(Send("b", 1)), Reason::kPoolFull);
  rig().Finish(0);
  EXPECT_EQ(Result(running), std::nullopt);

  const Call successor = Send("b", 1);
  RunAll();
  uint64_t zero_state = 0;
  EXPECT_EQ(ReadWords(*successor->outcomes[0].payload), AdvanceHash(zero_state, Tokens(1)));
}

TEST_F(SchedulerTest, RefusalsNameTheirLimit) {
  limits_.max_sessions = 2;
  limits_.max_queued_appends = 3;
  limits_.max_queued_appends_per_session = 2;
  Send("a", 1);
  Send("a", 1);
  EXPECT_THAT(Message(Send("a", 1)), HasSubstr("max_queued_appends_per_session (2)"));
  Send("b", 1);
  EXPECT_THAT(Message(Send("b", 1)), HasSubstr("max_queued_appends (3)"));
  RunAll();
  EXPECT_THAT(Message(Send("c", 1)), HasSubstr("max_sessions (2)"));
}

TEST_F(SchedulerTest, RetriesJoinTheirAppendInAFullQueueUpToMaxWaiters) {
  limits_.max_queued_appends = 1;
  const Append append = Next("a");
  std::vector<Call> calls(kMaxWaiters);
  for (Call& call : calls) call = Send(append, 1);
  EXPECT_EQ(Result(Send(append, 1)), Reason::kOverloaded);
  EXPECT_THAT(RunAll(), ElementsAre("decode 0: 1"));
  for (const Call& call : calls) EXPECT_EQ(call->outcomes[0].replayed, call != calls.front());
}

TEST_F(SchedulerTest, ARequestIdReusedWithOtherTokensIsRefused) {
  const Append append = Next("a");
  Send(append, 2);
  EXPECT_EQ(Result(Send(append, 3)), Reason::kBadRequest);
  RunAll();
  EXPECT_EQ(Result(Send(append, 3)), Reason::kBadRequest);
}

TEST_F(SchedulerTest, ACommitTooOldToRememberStillNeverRunsAgain) {
  limits_.reply_cache_bytes = 0;
  Send("a", 1);
  const Append append = Next("a");
  Send(append, 1);
  for (size_t step = 0; step < kRecentCommits; ++step) {
    RunAll();
    ASSERT_EQ(Result(Send(append, 1)), Reason::kReplyLost);
    Send("a", 1);
  }
  RunAll();
  EXPECT_EQ(Result(Send(append, 1)), Reason::kWrongPosition);
}

TEST_F(SchedulerTest, KeepsOnlyTheLatestTombstones) {
  limits_.max_tombstones = 2;
  for (const char* id : {"a", "b", "a", "c"}) {
    Send(id, 1);
    Close(id);
  }
  EXPECT_EQ(ReasonOf(rig().scheduler().Describe({0, "a"})), Reason::kSessionClosed);
  EXPECT_EQ(ReasonOf(rig().scheduler().Describe({0, "b"})), Reason::kUnknownSession);
}

TEST_F(SchedulerTest, CancellingStopsAPrefillAtTheEndOfItsSlice) {
  const Call call = Send("a", 3 * kSlice);
  Start(0);
  rig().Cancel(*call);
  EXPECT_FALSE(call->answered) << "the back end still has its buffers";
  rig().Finish(0);
  EXPECT_EQ(Result(call), Reason::kCancelled);
  EXPECT_TRUE(rig().scheduler().idle());
}

TEST_F(SchedulerTest, WorkPastItsDeadlineNeverStarts) {
  const Call call = rig().Submit({rig().Stage(Next("a"), Tokens(1))}, absl::Seconds(1));
  rig().now += absl::Seconds(1);
  EXPECT_EQ(RunOne(), "nothing");
  EXPECT_EQ(Result(call), Reason::kDeadlineExceeded);
}

TEST_F(SchedulerTest, IdleTimeCountsFromTheEndOfTheLastWork) {
  Send("a", 1);
  EXPECT_EQ(rig().scheduler().NextTick(), absl::InfiniteFuture());
  rig().now += absl::Minutes(1);
  RunAll();
  EXPECT_EQ(rig().scheduler().NextTick(), rig().now + absl::Seconds(10));
}

TEST_F(SchedulerTest, AnExportSeesTheAppendsAcceptedBeforeIt) {
  Send("a", 70);
  const auto exported = rig().SubmitExport({0, "a"});
  Send("a", 1);
  EXPECT_THAT(RunAll(), ElementsAre("prefill 0: 64", "prefill 0: 6", "export 0: 1", "decode 0: 1"));
  uint64_t state = 0;
  AdvanceHash(state, Tokens(70));
  EXPECT_EQ(exported->state, state);
}

TEST_F(SchedulerTest, APositionCannotWrapAround) {
  const Position last{std::numeric_limits<uint64_t>::max()};
  rig().SubmitImport({.session = {0, "a"}, .request_id = "import", .position = last}, 0);
  EXPECT_EQ(Result(Send("a", 1)), Reason::kTooLarge);
}

TEST_F(SchedulerTest, StoppingFinishesAcceptedWorkAndAnswersRetries) {
  const Append append = Next("a");
  const Call accepted = Send(append, kSlice);
  rig().scheduler().StopAdmitting(rig().now);
  EXPECT_EQ(Result(Send("a", 1)), Reason::kShuttingDown);
  EXPECT_EQ(Result(Send("b", 1)), Reason::kShuttingDown);
  RunAll();
  EXPECT_EQ(Result(accepted), std::nullopt);
  EXPECT_EQ(Result(Send(append, kSlice)), std::nullopt);
}

TEST_F(SchedulerTest, RewindsAndEmptyAppendsNeedNoJobAndLeaveTheDraftOpen) {
  SendDraft("a", 5);
  RunAll();
  for (const int rewind : {2, 0, 1})
    EXPECT_EQ(Result(Send(Rewinding("a", rewind), 0)), std::nullopt);
  EXPECT_TRUE(rig().scheduler().idle());
  EXPECT_EQ(Describe("a").position, Position{2});
  EXPECT_THAT(Message(Send(Rewinding("a", 3), 0)), HasSubstr("draft has only 2 left"));

  Send("a", 1);
  RunAll();
  EXPECT_THAT(Message(Send(Rewinding("a", 1), 0)), HasSubstr("no draft"));
}

TEST_F(SchedulerTest, ARewindMayQueueBehindItsDraftButNothingBehindARewind) {
  SendDraft("a", 4);
  const Call rewind = Send(Rewinding("a", 3), 0);
  Append behind = Next("a");
  behind.position = Position{1};
  EXPECT_THAT(Message(Send(behind, 1)), HasSubstr("has a rewind queued"));
  EXPECT_THAT(RunAll(), ElementsAre("decode 0: 4"));
  EXPECT_EQ(Result(rewind), std::nullopt);
  EXPECT_EQ(Result(Send(behind, 1)), Reason::kWrongEpoch);
}

TEST_F(SchedulerTest, CancellingAPrefillAlsoCancelsItsRewind) {
  SendDraft("a", 6);
  RunAll();
  Send(Rewinding("a", 1), 0);
  const Answer before = Describe("a");
  const Call prefill = Send(Rewinding("a", 2), 3 * kSlice);
  RunOne();
  rig().Cancel(*prefill);
  EXPECT_EQ(Result(prefill), Reason::kCancelled);
  EXPECT_EQ(Describe("a").epoch, before.epoch);
  EXPECT_EQ(Describe("a").rewindable_tokens, 5);

  const auto exported = rig().SubmitExport({0, "a"});
  RunAll();
  uint64_t state = 0;
  AdvanceHash(state, Tokens(5));
  EXPECT_EQ(exported->state, state);
}

TEST_F(SchedulerTest, ARequestIdReusedWithAnotherRewindIsRefused) {
  SendDraft("a", 4);
  Append append = Rewinding("a", 1);
  Send(append, 0);
  RunAll();
  append.rewind = 2;
  EXPECT_EQ(Result(Send(append, 0)), Reason::kBadRequest);
}

TEST_F(SchedulerTest, AnotherSessionsEpochFindsNoneOfItsReplies) {
  Send("a", 1);
  Send("b", 1);
  Append append = Next("a");
  Send(append, 1);
  RunAll();
  append.session.id = "b";
  EXPECT_EQ(Result(Send(append, 1)), Reason::kWrongEpoch);
}

TEST_F(SchedulerTest, ARewindCountsAsActivity) {
  SendDraft("a", 1);
  RunAll();
  rig().now += absl::Seconds(9);
  Send(Rewinding("a", 1), 0);
  EXPECT_EQ(rig().scheduler().NextTick(), rig().now + absl::Seconds(10));
}

TEST_F(SchedulerTest, TimesAddUpOverSlices) {
  const Call call = Send("a", 2 * kSlice);
  for (int slice = 0; slice < 2; ++slice) {
    rig().now += absl::Milliseconds(5);
    Start(0);
    rig().now += absl::Seconds(1);
    rig().Finish(0);
  }
  const AppendTimes times = call->outcomes[0].times.value();
  EXPECT_EQ(times.queue, absl::Milliseconds(10));
  EXPECT_EQ(times.copy, absl::Microseconds(2));
  EXPECT_EQ(times.kernel, absl::Microseconds(4));
}

}  // namespace
}  // namespace rondo::test
