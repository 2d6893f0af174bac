// What a lone server remembers of sessions that have ended.

#include "gtest/gtest.h"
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

TEST_F(DirectoryTest, AnOpenThatComesAgainAfterARestartCannotBringItsSessionBack) {
  const Append open = Next("closed");
  Send(open, 1);
  Send("expired", 1);
  RunUntilIdle();
  const Epoch epoch = Describe("closed").epoch;
  Close("closed");
  rig().scheduler().Tick(rig().now += limits_.idle_timeout);
  Crash();

  EXPECT_EQ(ReasonOf(Describe("expired")), Reason::kSessionExpired);
  EXPECT_EQ(Result(Send(open, 1)), Reason::kSessionClosed);
  Send("closed", 1);
  EXPECT_GT(Describe("closed").epoch, epoch);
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
  EXPECT_EQ(rig().scheduler().TakeCensus().lost_sessions, 1);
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
