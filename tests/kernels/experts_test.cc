// The experts' kernels for each kind of GPU. tests/backend/experts_test.cc has the whole stage.
#include <cmath>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/kernels/experts_rig.h"
#include "tests/support/on_device.h"
#include "tests/support/test_main.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

class CudaExpertsTest : public testing::TestWithParam<WeightFormat> {
 protected:
  void SetUp() override { NeedGpu(); }
};

// With 3 multiprocessors a block takes many tasks, and its ring of stages wraps round many times.
TEST_P(CudaExpertsTest, EveryKindOfGpuMatchesTheReference) {
  constexpr int kColumns = 712;
  const cuda::Gpu gpus[] = {{FirstGpu().compute_capability, 3}, {80, 3}};
  const RandomExperts experts({{.experts = 6, .chosen = 2, .shared = SharedExpert::kPlain},
                               kColumns,
                               176,
                               true,
                               GetParam()});
  for (const auto& [dtype, tokens] :
       {std::pair(DType::kBf16, 200), {DType::kFp16, 30}, {DType::kBf16, 1}}) {
    const std::vector<std::byte> input = RandomElements(dtype, int64_t{tokens} * kColumns, 1);
    const std::vector<double> wide = Widen(dtype, input);
    const std::vector<float> in(wide.begin(), wide.end());
    const std::vector<double> expected = experts.Apply(in);
    ExpertsRig rig;
    ASSERT_EQ(rig.Load(experts, dtype), absl::OkStatus());
    for (const cuda::Gpu& gpu : gpus) {
      SCOPED_TRACE(absl::StrCat(NameOf(dtype), " for sm_", gpu.compute_capability));
      ASSERT_EQ(rig.SetBatch(input, experts.Logits(in)), absl::OkStatus());
      ASSERT_EQ(rig.Enqueue(gpu, nullptr), absl::OkStatus());
      EXPECT_EQ(FindMismatch(Widen(dtype, rig.Outputs().value()), expected, tokens,
                             dtype == DType::kBf16 ? 1e-2 : 1.5e-3),
                std::nullopt);
    }
  }
}

// A token's columns take two warps and a part of a third.
TEST_P(CudaExpertsTest, TheFusedResidualAndNormMatchTheReference) {
  constexpr int64_t kColumns = 648;
  constexpr int64_t kTokens = 11;
  constexpr float kScale = 0.7;
  constexpr float kEpsilon = 0.1;
  const RandomExperts experts({{.experts = 12, .chosen = 10}, kColumns, 32, true, GetParam()});
  const auto floats = [](DType dtype, int64_t count, uint32_t seed) {
    const std::vector<double> wide = Widen(dtype, RandomElements(dtype, count, seed));
    return std::vector<float>(wide.begin(), wide.end());
  };
  const std::vector<float> residual = floats(DType::kFp32, kTokens * kColumns, 2);
  const std::vector<float> weight = floats(DType::kFp32, kColumns, 3);
  for (const DType dtype : {DType::kBf16, DType::kFp16}) {
    SCOPED_TRACE(NameOf(dtype));
    const std::vector<float> in = floats(dtype, kTokens * kColumns, 1);
    std::vector<double> sums = experts.Apply(in);
    std::vector<double> squares(kTokens);
    for (size_t i = 0; i < sums.size(); ++i) {
      sums[i] = residual[i] + kScale * sums[i];
      squares[i / kColumns] += sums[i] * sums[i] / kColumns;
    }
    std::vector<double> normalized(sums.size());
    for (size_t i = 0; i < sums.size(); ++i) {
      normalized[i] = sums[i] * weight[i % kColumns] / std::sqrt(squares[i / kColumns] + kEpsilon);
    }

    ExpertsRig rig;
    ASSERT_EQ(rig.Load(experts, dtype), absl::OkStatus());
    ASSERT_EQ(rig.SetBatch(RandomElements(dtype, kTokens * kColumns, 1), experts.Logits(in)),
              absl::OkStatus());
    ASSERT_EQ(rig.SetNorm(residual, weight, kScale, kEpsilon), absl::OkStatus());
    ASSERT_EQ(rig.Enqueue(FirstGpu(), nullptr), absl::OkStatus());
    const std::vector<float> added = rig.Residual().value();
    const double limit = dtype == DType::kBf16 ? 5e-3 : 1e-3;
    EXPECT_EQ(FindMismatch(std::vector<double>(added.begin(), added.end()), sums, kTokens, limit),
              std::nullopt);
    EXPECT_EQ(FindMismatch(Widen(dtype, rig.Outputs().value()), normalized, kTokens, limit),
              std::nullopt);
  }
}

INSTANTIATE_TEST_SUITE_P(, CudaExpertsTest,
                         testing::Values(kBf16Weights, kFp8BlockWeights, kInt4GroupWeights),
                         [](const auto& test) { return std::string(test.param.name); });

// It needs no GPU.
TEST(PanelLayoutTest, QuantisedExpertsStayNarrow) {
  for (const WeightFormat& format : kQuantizedFormats) {
    RandomMatrix weights(512, 1);
    weights.Add(format, 256);
    const Matrix* matrix = &weights.matrix();
    const auto layout = cuda::PanelLayout::For({&matrix, 1}, true, DType::kBf16);
    const bool splits_slabs = format.tile_columns % cuda::kSlabColumns != 0;
    EXPECT_EQ(layout.encoding, splits_slabs ? Encoding::kFloat : format.encoding) << format.name;
    if (splits_slabs) continue;
    EXPECT_LE(layout.expert_bytes(), WeightBytes(*matrix, DType::kBf16) * 5 / 4) << format.name;
  }
}

}  // namespace
}  // namespace rondo::test
