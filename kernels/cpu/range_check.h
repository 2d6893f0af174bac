#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "kernels/dtype.h"

namespace rondo::cpu {

// The index of the first element of `data` that is NaN or outside [min, max], if there is one.
// `data` need not be aligned.
std::optional<int64_t> FindOutOfRange(DType dtype, std::span<const std::byte> data, float min,
                                      float max);

// The same for NaN among values of E4M3, which has no infinities.
std::optional<int64_t> FindFp8Nan(std::span<const std::byte> data);

bool AllFinite(DType dtype, std::span<const std::byte> data);

}  // namespace rondo::cpu
