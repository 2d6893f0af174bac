#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "kernels/cpu/product.h"
#include "tests/support/random_matrix.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

cpu::PackedMatrix Packed(const Matrix& matrix, DType dtype) {
  return {matrix, dtype, [](int64_t tasks, const auto& task) {
            for (int64_t i = 0; i < tasks; ++i) task(i);
          }};
}

std::vector<float> CpuProduct(const cpu::PackedMatrix& weights, std::span<const float> in) {
  const int64_t columns = weights.columns();
  const int64_t tokens = std::ssize(in) / columns;
  cpu::Product product(weights, tokens);
  for (int64_t i = 0; i < tokens; ++i) product.SetInput(i, in.subspan(i * columns, columns));

  std::vector<float> out(tokens * weights.rows());
  std::vector<float> scratch;
  for (int64_t index = 0; index < product.num_parts(); ++index) {
    const cpu::ProductPart part = product.RunPart(index, scratch);
    for (int64_t i = 0; i < part.tokens; ++i) {
      std::ranges::copy(part.Of(i), &out[(part.first_token + i) * weights.rows() + part.first_row]);
    }
  }
  return out;
}

std::vector<float> NormalTokens(int64_t tokens, int64_t columns) {
  std::mt19937 random(1);
  std::vector<float> values(tokens * columns);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
  return values;
}

// Every format, in blocks that start and end within panels and within tiles of scales.
void AddEveryFormat(RandomMatrix& weights) {
  weights.AddZeros(2);
  for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    weights.Add({.dtype = dtype}, 19);
  }
  for (const WeightFormat& format : kQuantizedFormats) {
    weights.Add(format, 21, 117);
    weights.AddZeros(3);
  }
  weights.Add(kBf16Weights, 150);
}

// Runs its tests with the best instruction set, then with at most AVX2, and then with at most SSE4.
class CpuProductTest : public testing::TestWithParam<int64_t> {
 protected:
  CpuProductTest() { hwy::DisableTargets(GetParam()); }
  ~CpuProductTest() override { hwy::DisableTargets(0); }
};

INSTANTIATE_TEST_SUITE_P(Targets, CpuProductTest, testing::Values(0, HWY_AVX2 - 1, HWY_SSE4 - 1));

TEST_P(CpuProductTest, MatchesTheExactProduct) {
  for (const int64_t columns : {1, 13, 128, 333}) {
    RandomMatrix weights(columns, 0);
    AddEveryFormat(weights);
    const std::vector<float> in = NormalTokens(9, columns);
    EXPECT_EQ(FindMismatch(Widen(CpuProduct(Packed(weights.matrix(), DType::kFp32), in)),
                           weights.Multiply(in), 9, 1e-6),
              std::nullopt)
        << columns;
  }
}

TEST_P(CpuProductTest, QuantisingInputsToInt16LosesFarLessThanBf16Rounding) {
  RandomMatrix weights(512, 0);
  weights.Add(kInt4GroupWeights, 64);
  std::vector<float> in = NormalTokens(3, 512);
  in[7] = 1000;  // An outlier, as language models have.
  EXPECT_EQ(FindMismatch(Widen(CpuProduct(Packed(weights.matrix(), DType::kBf16), in)),
                         weights.Multiply(in), 3, 2e-4),
            std::nullopt);
}

TEST_P(CpuProductTest, ATokenHasTheSameBitsInAnyBatch) {
  constexpr int64_t kColumns = 270;
  RandomMatrix weights(kColumns, 0);
  AddEveryFormat(weights);
  const std::vector<float> in = NormalTokens(193, kColumns);
  for (const DType dtype : {DType::kBf16, DType::kFp32}) {
    const cpu::PackedMatrix packed = Packed(weights.matrix(), dtype);
    const std::vector<float> together = CpuProduct(packed, in);
    for (const int64_t tokens : {0, 1, 2, 3, 4, 5, 8, 9, 64}) {
      const std::vector<float> few = CpuProduct(packed, std::span(in).last(tokens * kColumns));
      EXPECT_TRUE(std::ranges::equal(few, std::span(together).last(few.size()))) << tokens;
    }
  }
}

TEST_P(CpuProductTest, ANanSpoilsAllOfItsTokenAndNoOther) {
  RandomMatrix weights(200, 0);
  AddEveryFormat(weights);
  std::vector<float> in = NormalTokens(3, 200);
  in[200 + 131] = std::numeric_limits<float>::quiet_NaN();
  const std::vector<float> out = CpuProduct(Packed(weights.matrix(), DType::kBf16), in);
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    ASSERT_EQ(std::isnan(out[i]), i / weights.matrix().rows() == 1) << i;
  }
}

TEST_P(CpuProductTest, RowsReadBackAsTheyWereStored) {
  constexpr int64_t kColumns = 333;
  RandomMatrix weights(kColumns, 0);
  AddEveryFormat(weights);
  const std::vector<float> expected(weights.values().begin(), weights.values().end());
  std::vector<float> got(expected.size());
  ReadRows(weights.matrix(), 0, weights.matrix().rows(), DType::kFp32,
           std::as_writable_bytes(std::span(got)));
  EXPECT_TRUE(got == expected);

  std::ranges::fill(got, 1);
  const cpu::PackedMatrix packed = Packed(weights.matrix(), DType::kFp32);
  for (int64_t row = 0; row < packed.rows(); ++row) {
    packed.ReadRow(row, std::span(got).subspan(row * kColumns, kColumns));
  }
  EXPECT_TRUE(got == expected);
}

TEST(PackedMatrixTest, WeightsStayAsNarrowAsTheyWereStored) {
  for (const auto& [format, bits] :
       {std::pair{kBf16Weights, 16.0}, std::pair{kFp8BlockWeights, 8.25},
        std::pair{kInt4GroupWeights, 4.25}}) {
    RandomMatrix weights(256, 0);
    weights.Add(format, 128);
    EXPECT_EQ(cpu::PackedMatrix::BytesFor(weights.matrix(), DType::kFp32), 256 * 128 * bits / 8);
  }
}

}  // namespace
}  // namespace rondo::test
