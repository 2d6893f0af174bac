#pragma once

#include <cstdint>

#include "kernels/operator.h"
#include "kernels/round_up.h"

namespace rondo::cuda {

// Finds the key head that a value head reads. The host computes the ratio, so that no block has to
// divide.
struct KeyHeadMap {
  static KeyHeadMap For(const OperatorSpec& spec) {
    return {CeilDiv(uint64_t{1} << 32, spec.heads_per_key_head())};
  }

  __device__ int Of(unsigned value_head) const { return value_head * ratio >> 32; }

  uint64_t ratio;  // key_heads / value_heads in units of 2^-32, rounded up.
};

}  // namespace rondo::cuda
