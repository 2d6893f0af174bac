#pragma once

namespace rondo {

// Every Columns starts at a multiple of this, and the width of a row is one too, which makes any
// vector load and any tensor-core product legal.
inline constexpr int kColumnAlignment = 8;

// A range of a token's row of activations: see kernels/network.h.
struct Columns {
  int first = 0;
  int count = 0;
};

}  // namespace rondo
