#include "kernels/cpu/range_check.h"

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

}  // namespace rondo::cpu
