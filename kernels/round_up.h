#pragma once

#include <concepts>
#include <type_traits>

namespace rondo {

// Both require value >= 0 and unit > 0.
template <std::integral T>
constexpr T CeilDiv(T value, std::type_identity_t<T> unit) {
  return (value + unit - 1) / unit;
}

template <std::integral T>
constexpr T RoundUp(T value, std::type_identity_t<T> unit) {
  return CeilDiv(value, unit) * unit;
}

}  // namespace rondo
