#include "kernels/cpu/range_check.h"

#include <limits>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tests/support/specs.h"

namespace rondo::test {
namespace {

TEST(RangeCheckTest, FindsTheFirstBadValueAnywhereInUnalignedData) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  constexpr int64_t kCount = 4099;
  for (const DType dtype : kDTypes) {
    std::vector<std::byte> storage(1 + kCount * SizeOf(dtype));
    const std::span data = std::span(storage).subspan(1);
    for (int64_t i = 0; i < kCount; ++i) StoreElement(dtype, i % 2 == 0 ? 1 : 2, data.data(), i);
    EXPECT_EQ(cpu::FindOutOfRange(dtype, data, 1, 2), std::nullopt);

    for (const float bad :
         {0.5F, 3.0F, kInfinity, -kInfinity, std::numeric_limits<float>::quiet_NaN()}) {
      for (const int64_t index : {0, 17, 2047, 2048, 4098}) {
        StoreElement(dtype, bad, data.data(), index);
        EXPECT_EQ(cpu::FindOutOfRange(dtype, data, 1, 2), index) << NameOf(dtype) << " " << bad;
        StoreElement(dtype, bad, data.data(), kCount - 1);
        EXPECT_EQ(cpu::FindOutOfRange(dtype, data, 1, 2), index) << "with a later bad value too";
        StoreElement(dtype, 1, data.data(), index);
        StoreElement(dtype, 1, data.data(), kCount - 1);
      }
    }
  }
}

TEST(RangeCheckTest, AgreesWithAComparisonForEveryValueOf16Bits) {
  const std::pair<float, float> ranges[] = {{-3, -0.5}, {-1, 0}, {0, 1}, {-1024, 1024}};
  for (const DType dtype : {DType::kBf16, DType::kFp16}) {
    for (const auto& [min, max] : ranges) {
      std::vector<uint16_t> values(67);
      const std::span data = std::as_writable_bytes(std::span(values));
      for (int64_t i = 0; i < std::ssize(values); ++i) StoreElement(dtype, max, data.data(), i);
      for (int bits = 0; bits < 1 << 16; ++bits) {
        const int64_t index = bits % std::ssize(values);
        const uint16_t good = std::exchange(values[index], bits);
        const float value = LoadElement(dtype, data.data(), index);
        ASSERT_EQ(cpu::FindOutOfRange(dtype, data, min, max),
                  value >= min && value <= max ? std::nullopt : std::optional(index))
            << NameOf(dtype) << " " << value << " in " << min << " to " << max;
        values[index] = good;
      }
    }
  }
}

}  // namespace
}  // namespace rondo::test
