// Batches whose offsets or block counts overflow 16 or 32 bits. They need about 12 GiB of GPU.
#include <vector>

#include "gtest/gtest.h"
#include "tests/support/gpu_workload.h"
#include "tests/support/rig.h"
#include "tests/support/specs.h"

namespace rondo::test {
namespace {

class CudaScaleTest : public GpuTest {
 protected:
  static absl::Status Verify(const OperatorSpec& spec, int sessions, int tokens) {
    ABSL_ASSIGN_OR_RETURN(GpuWorkload workload,
                          GpuWorkload::Make({.op = RandomOperator(spec, 1),
                                             .lengths = std::vector<int>(sessions, tokens)}));
    return workload.Verify(2);
  }
};

TEST_F(CudaScaleTest, TokensPastFourGibibytes) {
  EXPECT_EQ(Verify(TunedSpec(Family::kSsd, DType::kBf16, 1, 80), 64, 8192), absl::OkStatus());
  EXPECT_EQ(Verify(TunedSpec(Family::kSsd, DType::kFp32, 1, 80), 256, 1024), absl::OkStatus());
  EXPECT_EQ(Verify(TunedSpec(Family::kDiagonal, DType::kFp32, 1, 32), 256, 1100), absl::OkStatus());
}

TEST_F(CudaScaleTest, MoreBlocksThanASixteenBitGrid) {
  const OperatorSpec spec = TunedSpec(Family::kKda, DType::kBf16, 32, 32);
  EXPECT_EQ(Verify(spec, 2048, 1), absl::OkStatus());
  EXPECT_EQ(Verify(spec, 2048, 9), absl::OkStatus());
}

TEST_F(CudaScaleTest, AFarSlotGivesTheSameBits) {
  constexpr int kFar = 4099;
  const OperatorSpec spec = TunedSpec(Family::kGdn, DType::kBf16, 16, 32);
  Rig rig(Device::kCuda, RandomOperator(spec, 1), {.slots = kFar + 1});
  const Tokens prompt(spec, 20, 2);
  const Tokens step(spec, 1, 3);
  EXPECT_TRUE(rig.Prefill(Rig::kZeros, kFar, prompt) == rig.Prefill(Rig::kZeros, 1, prompt));
  EXPECT_TRUE(rig.Decode(kFar, step) == rig.Decode(1, step));
  EXPECT_TRUE(rig.Export(kFar) == rig.Export(1));
}

}  // namespace
}  // namespace rondo::test
