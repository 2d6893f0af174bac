#include "server/rpc/task_pool.h"

#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "gtest/gtest.h"

namespace rondo::test {
namespace {

using std::chrono_literals::operator""ms;

TEST(TaskPool, RunsEveryTaskWhetherItsThreadsWatchOrSleep) {
  for (const auto vigil : {0ms, 1ms}) {
    std::atomic<int> done = 0;
    {
      TaskPool pool("test", 3, vigil);
      const auto post = [&] {
        for (int i = 0; i < 500; ++i) {
          pool.Post([&] { ++done; });
          if (i % 100 == 0) std::this_thread::sleep_for(2ms);
        }
      };
      const std::jthread other(post);
      post();
    }
    EXPECT_EQ(done, 1000);
  }
}

TEST(TaskPool, ATaskThatBlocksTheWatcherHoldsUpNoOther) {
  std::promise<void> first_started;
  std::promise<void> second_ran;
  std::future_status waited = std::future_status::timeout;
  {
    TaskPool pool("test", 2, 50ms);
    pool.Post([&] {
      first_started.set_value();
      waited = second_ran.get_future().wait_for(30'000ms);
    });
    first_started.get_future().wait();
    pool.Post([&] { second_ran.set_value(); });
  }
  EXPECT_EQ(waited, std::future_status::ready);
}

}  // namespace
}  // namespace rondo::test
