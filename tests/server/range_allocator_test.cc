#include "server/base/range_allocator.h"

#include <algorithm>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace rondo {
namespace {

TEST(RangeAllocatorTest, TakesTheSmallestGapThatFits) {
  RangeAllocator ranges(100, /*alignment=*/1);
  for (const int64_t size : {30, 10, 20, 10}) ranges.Allocate(size);
  ranges.Free(0, 30);
  ranges.Free(40, 20);
  EXPECT_EQ(ranges.Allocate(15), 40);
}

TEST(RangeAllocatorTest, AlignsRangesFromEitherEnd) {
  RangeAllocator ranges(100, /*alignment=*/16);
  EXPECT_EQ(ranges.Allocate(1), 0);
  EXPECT_EQ(ranges.Allocate(17), 16);
  EXPECT_EQ(ranges.AllocateLast(5), 80);
  EXPECT_EQ(ranges.unused(), 32);
  EXPECT_FALSE(ranges.CanAllocate(33));

  ranges.Free(16, 17);
  EXPECT_EQ(ranges.Allocate(64), 16);
}

TEST(RangeAllocatorTest, AgreesWithAMapOfEveryByte) {
  constexpr int64_t kCapacity = 300;
  RangeAllocator ranges(kCapacity, /*alignment=*/1);
  std::string map(kCapacity, '.');
  std::vector<std::pair<int64_t, int64_t>> held;
  std::mt19937 random(1);
  for (int step = 0; step < 20'000; ++step) {
    if (!held.empty() && random() % 5 < 2) {
      std::swap(held[random() % held.size()], held.back());
      const auto [offset, size] = held.back();
      held.pop_back();
      ranges.Free(offset, size);
      map.replace(offset, size, size, '.');
    } else {
      const int64_t size = 1 + random() % 40;
      const std::string gap(size, '.');
      const std::optional<int64_t> offset = ranges.Allocate(size);
      ASSERT_EQ(offset.has_value(), map.find(gap) != std::string::npos) << size << " in " << map;
      if (!offset) continue;
      ASSERT_EQ(map.substr(*offset, size), gap);
      map.replace(*offset, size, size, '#');
      held.emplace_back(*offset, size);
    }
    ASSERT_EQ(ranges.used(), std::ranges::count(map, '#'));
  }
}

}  // namespace
}  // namespace rondo
