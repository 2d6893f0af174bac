#include "server/rpc/stall_timer.h"

#include <memory>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "gtest/gtest.h"

namespace rondo::test {
namespace {

// The sleeps stand for a thread that loses its core for longer than the limit.
class StallTimerTest : public testing::Test {
 protected:
  const std::shared_ptr<absl::Notification> stalled_ = std::make_shared<absl::Notification>();
  StallTimer timer_{absl::Milliseconds(1), [stalled = stalled_] { stalled->Notify(); }};
};

TEST_F(StallTimerTest, ALimitThatPassesWhileAWriteStartsIsReportedAfterwards) {
  timer_.Time([&] {
    absl::SleepFor(absl::Milliseconds(50));
    EXPECT_FALSE(stalled_->HasBeenNotified());
  });
  ASSERT_TRUE(stalled_->WaitForNotificationWithTimeout(absl::Minutes(1)));
  EXPECT_FALSE(timer_.Stop());
}

TEST_F(StallTimerTest, AWriteThatEndsWhileItStartsHasNotStalled) {
  timer_.Time([&] {
    absl::SleepFor(absl::Milliseconds(50));
    EXPECT_TRUE(timer_.Stop());
  });
  EXPECT_FALSE(stalled_->HasBeenNotified());
}

}  // namespace
}  // namespace rondo::test
