#include "kernels/cpu/range_check.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "kernels/cpu/vectors.h"

namespace rondo::cpu {

std::optional<int64_t> FindOutOfRange(DType dtype, std::span<const std::byte> data, float min,
                                      float max) {
  const auto within = [&](float value) { return value >= min && value <= max; };
  if (data.empty()) return std::nullopt;
  const Extremes extremes = FindExtremes(dtype, data);
  if (within(extremes.lowest) && within(extremes.highest)) return std::nullopt;
  for (int64_t index = 0; index < std::ssize(data) / SizeOf(dtype); ++index) {
    if (!within(LoadElement(dtype, data.data(), index))) return index;
  }
  return std::nullopt;
}

std::optional<int64_t> FindFp8Nan(std::span<const std::byte> data) {
  constexpr uint8_t kNan = 0x7F;  // With either sign.
  const auto magnitude = [](std::byte code) -> uint8_t {
    return static_cast<uint8_t>(code) & kNan;
  };
  uint8_t largest = 0;  // With no early exit, the loop is vectorised.
  for (const std::byte code : data) largest = std::max(largest, magnitude(code));
  if (largest != kNan) return std::nullopt;
  return std::ranges::find(data, kNan, magnitude) - data.begin();
}

bool AllFinite(DType dtype, std::span<const std::byte> data) {
  if (data.empty()) return true;
  const Extremes extremes = FindExtremes(dtype, data);
  return std::isfinite(extremes.lowest) && std::isfinite(extremes.highest);
}

}  // namespace rondo::cpu
