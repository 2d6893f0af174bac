#include "server/backend/cpu/workers.h"

#include <algorithm>
#include <chrono>
#include <latch>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace rondo::test {
namespace {

TEST(WorkersTest, EveryTaskRunsOnceAndHasEndedOnReturn) {
  for (const int threads : {1, 2, 7}) {
    Workers workers(threads);
    for (int round = 0; round < 2000; ++round) {
      std::vector<int> runs(round % 97);
      workers.ForEach(std::ssize(runs), [&](int64_t task, std::vector<float>& scratch) {
        scratch.assign(1, 1);  // A race, if two threads shared it.
        runs[task] += static_cast<int>(scratch[0]);
      });
      ASSERT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
    }
  }
}

// Each task waits for all the others, so the loop hangs unless every thread wakes and takes one.
TEST(WorkersTest, ThreadsThatHaveGoneToSleepTakeTasksAgain) {
  Workers workers(3);
  for (int round = 0; round < 3; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::latch together(workers.count());
    workers.ForEach(workers.count(),
                    [&](int64_t, std::vector<float>&) { together.arrive_and_wait(); });
    EXPECT_TRUE(together.try_wait());
  }
}

}  // namespace
}  // namespace rondo::test
