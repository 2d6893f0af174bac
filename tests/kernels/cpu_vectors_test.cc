#include <algorithm>
#include <cmath>
#include <random>
#include <span>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "kernels/cpu/vectors.h"

namespace rondo::test {
namespace {

// Runs its tests with the best instruction set, then with at most AVX2, and then with at most SSE4.
// Their sizes are no multiples of a vector or of a block of rows.
class CpuVectorsTest : public testing::TestWithParam<int64_t> {
 protected:
  CpuVectorsTest() { hwy::DisableTargets(GetParam()); }
  ~CpuVectorsTest() override { hwy::DisableTargets(0); }

  std::vector<float> Random(int count) {
    std::vector<float> values(count);
    std::ranges::generate(values, [&] { return std::uniform_real_distribution(-1.0F)(random_); });
    return values;
  }

 private:
  std::mt19937 random_{1};
};

INSTANTIATE_TEST_SUITE_P(Targets, CpuVectorsTest, testing::Values(0, HWY_AVX2 - 1, HWY_SSE4 - 1));

TEST_P(CpuVectorsTest, HalvesConvertAtAnOddAddressAndTouchNothingBesideIt) {
  constexpr std::byte kUntouched{0xAB};
  for (const DType dtype : {DType::kBf16, DType::kFp16}) {
    const std::vector<float> values = Random(37);
    std::vector<std::byte> bytes(1 + 2 * values.size() + 1, kUntouched);
    cpu::Narrow(dtype, values, &bytes[1]);
    EXPECT_EQ(bytes.front(), kUntouched);
    EXPECT_EQ(bytes.back(), kUntouched);

    std::vector<float> widened(values.size());
    cpu::Widen(dtype, &bytes[1], widened);
    for (int i = 0; i < std::ssize(values); ++i) {
      EXPECT_EQ(widened[i], LoadElement(dtype, &bytes[1], i));
      EXPECT_NEAR(widened[i], values[i], std::abs(values[i]) / 256);
    }
  }
}

TEST_P(CpuVectorsTest, ExponentialsSumInDoublePrecision) {
  std::vector<float> values = Random(1001);
  values[3] = -3e38F;
  double expected = 0;
  for (const double value : values) expected += std::exp(value - 1);
  EXPECT_NEAR(cpu::SumOfExponentials(values, 1), expected, 1e-12 * expected);
}

TEST_P(CpuVectorsTest, AReplayHasTheBitsOfItsSteps) {
  constexpr int kRows = 19;
  constexpr int kPitch = 36;
  for (const bool channel_decay : {false, true}) {
    const std::vector<float> base_state = Random(kRows * kPitch);
    std::vector<float> stepped = base_state;
    std::vector<cpu::JournalEntry> journal;
    std::vector entries = {Random(3 * kPitch), Random(3 * kPitch), Random(3 * kPitch)};
    for (std::vector<float>& floats : entries) {
      float* const key = floats.data();
      float* const decay = key + kPitch;
      float* const updates = decay + kPitch;
      journal.push_back({key, decay, updates});
      const std::vector<float> values = Random(kRows);
      std::vector<float> outputs(kRows);
      cpu::TakeStep({stepped.data(), kRows, kPitch, channel_decay},
                    {.query = key,
                     .key = key,
                     .decay = decay,
                     .values = values.data(),
                     .beta = 0.5F,
                     .delta_rule = true},
                    updates, outputs.data());
    }
    std::vector<float> replayed(base_state.size());
    cpu::Replay({replayed.data(), kRows, kPitch, channel_decay}, base_state.data(), journal);
    EXPECT_NE(stepped, base_state);
    EXPECT_EQ(replayed, stepped);
  }
}

}  // namespace
}  // namespace rondo::test
