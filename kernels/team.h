// Some arithmetic is written once for both back ends, as the work of a team: one thread of the CPU
// (kernels/cpu/team.h), or a warp of the GPU (kernels/cuda/team.cuh). All members of a team make
// the same calls. Each takes every kSize-th element, from its Member() on.
#pragma once

#include <concepts>
#include <cstddef>

#include "kernels/dtype.h"

namespace rondo {

template <typename T>
concept Team = requires(DType dtype, std::byte* data, int index, float value) {
  { T::kSize } -> std::convertible_to<int>;
  { T::Member() } -> std::same_as<int>;
  // Over the team. Every member gets the same bits.
  { T::Sum(value) } -> std::same_as<float>;
  // One element of an array.
  { T::Load(dtype, data, index) } -> std::same_as<float>;
  T::Store(dtype, value, data, index);
};

}  // namespace rondo
