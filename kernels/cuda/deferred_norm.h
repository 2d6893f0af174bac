#pragma once

#include <cstdint>

#include "kernels/round_up.h"

namespace rondo::cuda {

// An RMS norm with no kernel of its own. A GEMM that reads the norm's result computes
//
//   W · (weight * x / rms(x)) = (W · (weight * x)) / rms(x)
//
// So the kernel that makes x writes weight * x, and each of its blocks leaves the sum of the
// squares of its part of x. The GEMM adds those up, and divides its outputs. Only bf16 has the
// range for x before the division.
struct DeferredNorm {
  static constexpr int kMaxParts = 256;

  constexpr float* SquaresOf(int row) const { return squares + int64_t{row} * RoundUp(parts, 4); }

  float* squares = nullptr;
  int parts = 0;  // The number of partial sums of squares that each row has.
  int columns;
  float epsilon;
};

}  // namespace rondo::cuda
