#include "server/backend/cuda/turnstile.h"

#include <atomic>
#include <chrono>
#include <thread>

#include "gtest/gtest.h"
#include "tests/support/test_main.h"

namespace rondo::test::turnstile {
namespace {

class CudaTurnstileTest : public GpuTest {};

absl::Status Finish(cuda::Lane& lane) {
  while (true) {
    if (const auto result = lane.Poll()) return result->status();
    std::this_thread::yield();
  }
}

TEST_F(CudaTurnstileTest, ALanesComputeStepWaitsForAnothers) {
  cuda::Turnstile turnstile;
  ASSERT_EQ(turnstile.Allocate(), absl::OkStatus());
  cuda::Lane first = cuda::Lane::Make(0).value();
  cuda::Lane second = cuda::Lane::Make(0).value();
  std::atomic<bool> held = false;
  cuda::Work slow{.compute = [&](cudaStream_t stream) {
    held = true;
    const auto hold = [](void* flag) { static_cast<std::atomic<bool>*>(flag)->wait(true); };
    return cuda::Check(cudaLaunchHostFunc(stream, hold, &held), "hold the stream");
  }};
  cuda::Work quick{.compute = [](cudaStream_t) { return absl::OkStatus(); }};
  turnstile.AddTo(slow);
  turnstile.AddTo(quick);
  first.Start(slow);
  while (!held) std::this_thread::yield();
  second.Start(quick);
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  const bool overtook = second.Poll().has_value();
  held = false;
  held.notify_one();
  EXPECT_FALSE(overtook);
  EXPECT_EQ(Finish(first), absl::OkStatus());
  if (!overtook) {
    EXPECT_EQ(Finish(second), absl::OkStatus());
  }
}

}  // namespace
}  // namespace rondo::test::turnstile
