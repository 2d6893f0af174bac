#include "server/base/task_pool.h"

#include <atomic>
#include <chrono>
#include <future>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/eventually.h"

namespace rondo::test {
namespace {

using std::chrono_literals::operator""ms;

constexpr std::chrono::seconds kPatience(30);

TEST(TaskPool, RunsEveryTaskWhetherItsThreadsSpinOrSleep) {
  for (const auto spin_time : {0ms, 1ms}) {
    std::atomic<int> done = 0;
    {
      TaskPool pool("test", 3, spin_time);
      const auto post = [&] {
        for (int i = 0; i < 500; ++i) {
          pool.Post([&] { ++done; });
          if (i % 100 == 0) std::this_thread::sleep_for(2ms);
        }
      };
      const std::jthread other(post);
      post();
      // The destructor wakes every thread, so it would hide a lost wake-up.
      EXPECT_TRUE(Eventually([&] { return done == 1000; }, kPatience));
    }
    EXPECT_EQ(done, 1000);
  }
}

TEST(TaskPool, RunsTheRemainingTasksInOrderBeforeItIsDestroyed) {
  std::vector<int> order;
  {
    TaskPool pool("test", 1);
    pool.Post([] { std::this_thread::sleep_for(20ms); });  // So that the others are left over.
    for (int i = 0; i < 3; ++i) pool.Post([&order, i] { order.push_back(i); });
  }
  EXPECT_THAT(order, ::testing::ElementsAre(0, 1, 2));
}

TEST(TaskPool, ATaskThatBlocksTheSpinningThreadHoldsUpNoOther) {
  std::promise<void> first_started;
  std::promise<void> first_may_end;
  std::atomic<bool> second_ran = false;
  TaskPool pool("test", 2, std::chrono::hours(1));
  ASSERT_TRUE(Eventually([&] { return pool.spinning(); }, kPatience));
  pool.Post([&] {
    first_started.set_value();
    first_may_end.get_future().wait();
  });
  first_started.get_future().wait();
  pool.Post([&] { second_ran = true; });
  EXPECT_TRUE(Eventually([&] { return second_ran.load(); }, kPatience));
  first_may_end.set_value();
}

TEST(TaskPool, SharedJobsRunOnceEachAndHaveEndedOnReturn) {
  TaskPool pool("test", 3);
  const auto share = [&] {
    for (size_t count = 0; count < 200; ++count) {
      std::vector<int> runs(count);
      pool.Share(count, count % 5, [&](size_t index) {
        std::this_thread::yield();
        ++runs[index];
      });
      EXPECT_THAT(runs, ::testing::Each(1));
    }
  };
  const std::jthread other(share);
  share();
}

TEST(TaskPool, SharedJobsRunSideBySide) {
  TaskPool pool("test", 2);
  std::atomic<int> begun = 0;
  pool.Share(3, 2, [&](size_t) {
    ++begun;
    EXPECT_TRUE(Eventually([&] { return begun == 3; }, kPatience));
  });
}

TEST(TaskPool, SharedJobsDoNotWaitForABusyPool) {
  std::promise<void> shared;
  std::future_status waited = std::future_status::timeout;
  int runs = 0;
  {
    TaskPool pool("test", 1);
    pool.Post([&] { waited = shared.get_future().wait_for(30'000ms); });
    pool.Share(4, 1, [&](size_t) { ++runs; });
    shared.set_value();
  }
  EXPECT_EQ(waited, std::future_status::ready);
  EXPECT_EQ(runs, 4);
}

}  // namespace
}  // namespace rondo::test
