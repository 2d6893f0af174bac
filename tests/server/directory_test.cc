// When sessions end, and what a lone server remembers of them.

#include "gmock/gmock.h"
#include "tests/server/scheduler_fixture.h"

namespace rondo::test {
namespace {

class DirectoryTest : public SchedulerTest {
 protected:
  DirectoryTest() {
    has_disk_ = true;
    restore_slots_ = kMinRestoreSlots;
  }

  void Crash() { rig().Restart(/*after_clean_stop=*/false, Epoch{1}); }
};

TEST_F(DirectoryTest, ADuplicateOpenAfterARestartCannotReviveAClosedSession) {
  const Append open = Next("closed");
  Send(open, 1);
  Send("expired", 1);
  RunUntilIdle();
  const Epoch epoch = Describe("closed").epoch;
  Close("closed");
  rig().scheduler().Tick(rig().now += *limits_.idle_timeout);
  Crash();

  EXPECT_EQ(ReasonOf(Describe("expired")), Reason::kSessionExpired);
  EXPECT_EQ(Result(Send(open, 1)), Reason::kSessionClosed);
  Send("closed", 1);
  EXPECT_GT(Describe("closed").epoch, epoch);
}

TEST_F(DirectoryTest, ASessionThatACrashFindsUnsavedIsLostUntilItIsClosed) {
  Send("a", 1);
  RunUntilIdle();
  Crash();
  EXPECT_EQ(Result(Send("a", 1)), Reason::kSessionLost);
  Close("a");
  RunUntilIdle();
  const Call reopened = Send("a", 1);
  RunUntilIdle();
  EXPECT_EQ(Result(reopened), std::nullopt);
}

TEST_F(DirectoryTest, WithNoTimeoutASessionExpiresOnlyToMakeRoomAndNeverIfKeptOrSaved) {
  limits_.idle_timeout.reset();
  limits_.max_sessions = 4;
  for (const char* id : {"kept", "saved", "older", "newer"}) {
    Send(id, 1);
    RunUntilIdle();
  }
  rig().scheduler().Submit(Keep{.session = {0, "kept"}}, rig().now);
  rig().Ask(Save{{0, "saved"}});
  RunUntilIdle();
  EXPECT_EQ(rig().scheduler().NextTick(), absl::InfiniteFuture());
  rig().now += kStaleAfter - absl::Seconds(1);
  EXPECT_EQ(Result(Send("too early", 1)), Reason::kPoolFull);

  rig().now += absl::Seconds(1);
  Fork("older", "child");
  EXPECT_EQ(ReasonOf(Describe("newer")), Reason::kSessionExpired) << "in place of the parent";
  RunUntilIdle();
  EXPECT_EQ(Result(Send("one more", 1)), Reason::kPoolFull);
}

TEST_F(DirectoryTest, AQuotaExpiresOnlyItsOwnersStaleSessions) {
  limits_.idle_timeout.reset();
  quotas_["ada"].max_sessions = 1;
  for (const char* owner : {"bob", "ada"}) {
    owner_ = owner;
    Send("old", 1);
    RunUntilIdle();
  }
  rig().now += kStaleAfter;
  Send("new", 1);
  EXPECT_EQ(ReasonOf(Describe("old")), Reason::kSessionExpired);
  EXPECT_THAT(rig().scheduler().SessionsOf("bob"), testing::ElementsAre(1, 0));
}

TEST_F(DirectoryTest, ALostSessionOutlastsAnyNumberOfLaterTombstones) {
  limits_.max_tombstones = 1;
  Send("lost", 1);
  StopAndRestart();
  rig().disk.Find({0, "lost"})->damaged = true;
  for (const char* id : {"lost", "a", "b"}) Send(id, 1);
  RunUntilIdle();
  Close("a");
  Close("b");

  EXPECT_EQ(ReasonOf(Describe("a")), Reason::kUnknownSession);
  EXPECT_EQ(ReasonOf(Describe("lost")), Reason::kSessionLost);
  Crash();
  EXPECT_EQ(rig().scheduler().CollectStats().lost_sessions, 1);
  Close("lost");
  EXPECT_EQ(ReasonOf(Describe("lost")), Reason::kSessionClosed);
}

TEST_F(DirectoryTest, ACleanRestartDoesNotHideAnEarlierRollback) {
  Send("a", 1);
  StopAndRestart();
  Crash();
  rig().scheduler().Submit(Keep{.session = {0, "a"}}, rig().now);
  StopAndRestart();
  EXPECT_TRUE(Describe("a").rolled_back);
}

}  // namespace
}  // namespace rondo::test
