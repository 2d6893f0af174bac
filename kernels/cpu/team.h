#pragma once

#include <cstddef>

#include "kernels/dtype.h"

namespace rondo::cpu {

// A team of one: see kernels/team.h.
struct ThreadTeam {
  static constexpr int kSize = 1;

  static int Member() { return 0; }
  static float Sum(float value) { return value; }
  static float Load(DType dtype, const std::byte* data, int index) {
    return LoadElement(dtype, data, index);
  }
  static void Store(DType dtype, float value, std::byte* data, int index) {
    StoreElement(dtype, value, data, index);
  }
};

}  // namespace rondo::cpu
