#include "kernels/cpu/range_check.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/vectors.h"

namespace rondo::cpu {

std::optional<int64_t> FindOutOfRange(DType dtype, std::span<const std::byte> data, float min,
                                      float max) {
  std::array<float, 2048> buffer;
  const int64_t count = std::ssize(data) / SizeOf(dtype);
  for (int64_t first = 0; first < count; first += std::ssize(buffer)) {
    const std::span values = std::span(buffer).first(std::min(std::ssize(buffer), count - first));
    Widen(dtype, &data[first * SizeOf(dtype)], values);
    if (AllWithin(values, min, max)) continue;
    const auto bad =
        std::ranges::find_if_not(values, [&](float x) { return x >= min && x <= max; });
    return first + (bad - values.begin());
  }
  return std::nullopt;
}

}  // namespace rondo::cpu
