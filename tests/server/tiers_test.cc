// Capacity, offloading, saves and quotas: the policies that the simulation cannot judge.

#include <cstdint>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "server/core/scheduling/batcher.h"
#include "server/core/state/state_store.h"
#include "tests/server/scheduler_fixture.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int64_t kOffloadedBytes = kSlotBytes / 2;

class TiersTest : public SchedulerTest {
 protected:
  // Room for so many sessions of model 0.
  void SetRoom(int device, int host, int disk, int restore_slots = kMinRestoreSlots) {
    spares_ = 1;
    restore_slots_ = restore_slots;
    has_disk_ = disk > 0;
    const int slots_for_one_of_each = model_count_ == 3 ? 4 : 2;
    limits_.state_pool_bytes = (device + (1 + restore_slots) * slots_for_one_of_each) * kSlotBytes;
    limits_.host_tier_bytes = host * kOffloadedBytes;
    limits_.disk_tier_bytes = disk * kOffloadedBytes;
  }

  // Appends a token to each of the sessions from "0" on, in turn.
  void AppendToEach(int sessions, int model = 0) {
    for (int id = 0; id < sessions; ++id) {
      rig().now += absl::Milliseconds(1);
      const Call call = Send(absl::StrCat(id), 1, model);
      RunUntilIdle();
      ASSERT_EQ(Result(call), std::nullopt) << id;
    }
  }

  std::vector<Tier> TiersOf(int sessions, int model = 0) {
    std::vector<Tier> tiers(sessions);
    for (int id = 0; id < sessions; ++id) tiers[id] = Describe(absl::StrCat(id), model).tier;
    return tiers;
  }
};

TEST_F(TiersTest, RefusesOnlyWhenEveryTierIsFullAndCanStillRestoreEverySession) {
  SetRoom(2, 3, 4);
  for (int id = 0; id < 9; ++id) Send(absl::StrCat(id), 1);  // Faster than any of them can move.
  for (int run = 0; run < 2; ++run) {
    const Call refused = Send("one more", 1);
    EXPECT_EQ(Result(refused), Reason::kPoolFull);
    EXPECT_THAT(Message(refused), HasSubstr("disk_tier_bytes"));
    RunUntilIdle();
    AppendToEach(9);
    EXPECT_THAT(rig().scheduler().CollectStats().tiers,
                ElementsAre(testing::FieldsAre(2, 2 * kSlotBytes, 0),
                            testing::FieldsAre(3, 3 * kOffloadedBytes, 0),
                            testing::FieldsAre(4, 4 * kOffloadedBytes, 0)));
    StopAndRestart();
  }
  Close("0");
  const Call admitted = Send("one more", 1);
  RunUntilIdle();
  EXPECT_EQ(Result(admitted), std::nullopt);
}

TEST_F(TiersTest, TheLongestIdleSessionsAreOffloadedFirst) {
  SetRoom(2, 3, 100);
  AppendToEach(6);
  EXPECT_THAT(TiersOf(6), ElementsAre(Tier::kDisk, Tier::kDisk, Tier::kHost, Tier::kHost,
                                      Tier::kDevice, Tier::kDevice));
}

TEST_F(TiersTest, RestoresAreBatchedOverlapEvictionsAndLeaveALaneToDecode) {
  SetRoom(16, 100, 0, /*restore_slots=*/16);
  AppendToEach(24);
  for (int id = 0; id < 8; ++id) Send(absl::StrCat(id), 1);
  EXPECT_EQ(Start(0), "import 0: 4") << "with no wait for room";
  rig().Finish(0);
  EXPECT_EQ(RunOne(), "decode 0: 1 1 1 1");
  EXPECT_EQ(Start(0), "export 0: 4");
  EXPECT_EQ(Start(1), "import 0: 4");
  Send("23", 1);
  EXPECT_EQ(Start(2), "decode 0: 1");
}

TEST_F(TiersTest, SessionsThatAreNeverIdleTakeTurnsOnTheDevice) {
  SetRoom(0, 4, 0);
  for (int step = 0; step < 10; ++step) {
    for (const char* id : {"a", "b", "c"}) Send(id, 1);
  }
  const Call waiting = Send("d", 1);
  EXPECT_EQ(RunOne(), "decode 0: 1 1 1");
  rig().now += StateStore::kTimeSlice;
  for (int job = 0; job < Batcher::kMaxOvertakes + 3; ++job) RunOne();
  EXPECT_EQ(Result(waiting), std::nullopt);
  for (const char* id : {"a", "b", "c"}) EXPECT_GT(Describe(id).queued_tokens, 0);
}

TEST_F(TiersTest, ThePoolGoesToTheModelThatIsInUse) {
  model_count_ = 3;
  SetRoom(8, 100, 0);
  AppendToEach(8);
  for (int round = 0; round < 4; ++round) AppendToEach(4, kLanguageModel);
  EXPECT_THAT(TiersOf(4, kLanguageModel), testing::Each(Tier::kDevice));
  for (int round = 0; round < 4; ++round) AppendToEach(8);
  EXPECT_THAT(TiersOf(8), testing::Each(Tier::kDevice));
}

TEST_F(TiersTest, AForkIsOneCopyEvenInAFullPool) {
  SetRoom(1, 5, 0);
  AppendToEach(1);
  const auto forked = Fork("0", "child");
  EXPECT_EQ(RunOne(), "fork");
  EXPECT_EQ(ReasonOf(forked->answer.value()), std::nullopt);
  EXPECT_EQ(ReasonOf(Fork("0", "0")->answer.value()), Reason::kBadRequest);
}

TEST_F(TiersTest, ParentsThatFillTheDeviceMakeRoomForTheirChildren) {
  SetRoom(0, 4, 0);
  Send("a", 1);
  Send("b", 1);
  const auto first = Fork("a", "a's");
  const auto second = Fork("b", "b's");
  RunUntilIdle();
  EXPECT_EQ(ReasonOf(first->answer.value()), std::nullopt);
  EXPECT_EQ(ReasonOf(second->answer.value()), std::nullopt);
}

TEST_F(TiersTest, AStateInTheHostTierStaysThereWhileItIsWritten) {
  limits_.save_interval = absl::Seconds(1);
  SetRoom(0, 2, 1);
  AppendToEach(1);
  rig().scheduler().Tick(rig().now += limits_.save_interval);
  Send("0", 1);
  EXPECT_EQ(RunOne(), "nothing");
  RunUntilIdle();
  EXPECT_EQ(Describe("0").position, Position{2});
}

TEST_F(TiersTest, ASaveOnTheIntervalHoldsItsSessionOnlyForTheCopy) {
  limits_.save_interval = absl::Seconds(2);
  SetRoom(1, 0, 1);
  AppendToEach(1);
  const absl::Time due = rig().now + absl::Seconds(2);
  AppendToEach(1);
  ASSERT_EQ(rig().scheduler().NextTick(), due) << "from the first change";
  rig().scheduler().Tick(rig().now = due);
  Send("0", 1);
  EXPECT_THAT(RunAll(), ElementsAre("export 0: 1", "decode 0: 1"));
  RunUntilIdle();
  EXPECT_EQ(Describe("0").saved_position, Position{2});
  EXPECT_EQ(rig().scheduler().CollectStats().unsaved_sessions, 1);
}

TEST_F(TiersTest, ByDefaultASessionIsSavedSoonAfterItGoesQuietAndEachMinuteWhileItIsBusy) {
  limits_.save_interval = Limits().save_interval;
  limits_.idle_timeout.reset();
  SetRoom(2, 0, 1);
  Send("quiet", 1);
  std::vector<int> busy_saves;
  for (int second = 1; second <= 130; ++second) {
    const std::optional<Position> saved = Describe("busy").saved_position;
    Send("busy", 1);
    RunUntilIdle();
    rig().scheduler().Tick(rig().now += absl::Seconds(1));
    RunUntilIdle();
    if (Describe("busy").saved_position != saved) busy_saves.push_back(second);
    EXPECT_EQ(Describe("quiet").saved_position.has_value(), second >= 3) << second;
  }
  EXPECT_THAT(busy_saves, ElementsAre(60, 120));
  EXPECT_EQ(rig().scheduler().CollectStats().oldest_unsaved_change, absl::Seconds(10));
}

TEST_F(TiersTest, AStopWaitsForNoMoreThanASliceOfAPrefill) {
  const Call lengthy = Send("lengthy", 3 * kSlice);
  const Call nearly_done = Send("nearly done", 2 * kSlice);
  RunOne();
  rig().scheduler().StopAdmitting(rig().now);
  RunUntilIdle();
  EXPECT_EQ(Result(lengthy), Reason::kShuttingDown);
  EXPECT_EQ(Result(nearly_done), std::nullopt);
}

TEST_F(TiersTest, WorkThatNeedsAnEvictionIsRefusedUntilTheDiskRecovers) {
  SetRoom(0, 0, 10);
  std::vector<Call> calls;
  for (const char* id : {"0", "1", "2", "3"}) calls.push_back(Send(id, 1));
  RunUntilIdle(FakeDisk::Fate::kFail);
  EXPECT_EQ(Result(calls[2]), std::nullopt);
  EXPECT_EQ(Result(calls[3]), Reason::kDiskFailed);
  AppendToEach(4);
  EXPECT_EQ(Describe("1").position, Position{2});
}

TEST_F(TiersTest, AfterTheDeviceFailsTheHostTierIsStillSaved) {
  SetRoom(1, 10, 10);
  AppendToEach(3);
  rig().backend.Break();
  Send("2", 1);
  StopAndRestart();
  EXPECT_THAT(rig().disk.files, ElementsAre(testing::Key("/0/0"), testing::Key("/0/1")));
}

TEST_F(TiersTest, ASaveNeedsAFolder) {
  AppendToEach(1);
  EXPECT_EQ(ReasonOf(rig().Ask(Save{{0, "0"}})->answer.value()), Reason::kNoStateDir);
}

TEST_F(TiersTest, TheIdleTimeoutStartsOnlyWhenASessionIsNoLongerKept) {
  AppendToEach(1);
  rig().scheduler().Submit(Keep{.session = {0, "0"}}, rig().now);
  EXPECT_EQ(rig().scheduler().NextTick(), absl::InfiniteFuture());
  rig().now += absl::Hours(1);
  rig().scheduler().Submit(Keep{.session = {0, "0"}, .keep = false}, rig().now);
  EXPECT_EQ(rig().scheduler().NextTick(), rig().now + *limits_.idle_timeout);
}

TEST_F(TiersTest, AQuotaOfBytesCountsEveryModelAndOnlyItsOwner) {
  quotas_["ada"].max_state_bytes = 2 * kWordBytes;
  AppendToEach(3);
  owner_ = "ada";
  AppendToEach(1, /*model=*/0);
  AppendToEach(1, /*model=*/1);
  EXPECT_THAT(Message(Send("1", 1)), HasSubstr("max_state_bytes (16)"));
  EXPECT_THAT(rig().scheduler().SessionsOf("ada"), ElementsAre(1, 1));
  Close("0");
  AppendToEach(1);
}

TEST_F(TiersTest, PaginatesTheListOfOneOwnersSessions) {
  for (const char* owner : {"ad", "ada", "adam"}) {
    owner_ = owner;
    AppendToEach(3, /*model=*/0);
    AppendToEach(2, /*model=*/1);
  }
  const auto pages = [&](Listing listing) {
    std::string text;
    for (bool more = true; more; text += "|") {
      const ListResult page = rig().scheduler().List(listing);
      for (const auto& [key, answer] : page.sessions) {
        EXPECT_EQ(key.owner, listing.owner);
        absl::StrAppend(&text, " ", key.model, ":", key.id);
        listing.after = {.model = key.model, .id = key.id, .owner = "ad"};
      }
      more = page.more;
    }
    return text;
  };
  EXPECT_EQ(pages({.owner = "ada", .limit = 2}), " 0:0 0:1| 0:2 1:0| 1:1|");
  EXPECT_EQ(pages({.owner = "ada", .model = 0, .limit = 3}), " 0:0 0:1 0:2|");
  EXPECT_EQ(pages({.owner = "ada", .model = 1, .limit = 1}), " 1:0| 1:1|");
  EXPECT_EQ(pages({.owner = "", .limit = 2}), "|");
}

}  // namespace
}  // namespace rondo::test
