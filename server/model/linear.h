#pragma once

#include <cstdint>
#include <vector>

#include "kernels/network.h"

namespace rondo {

// A matrix with a bias for each row: a projection, or the filters of a convolution. Rows are cut
// and joined without a copy of the weights.
struct Linear {
  int rows() const { return static_cast<int>(weight.rows()); }

  // Up to `count` rows from `first` on: fewer if the matrix ends sooner.
  Linear Rows(int first, int count) const;
  // Both must have the same columns, unless one has no rows.
  void Append(const Linear& other);

  Matrix weight;
  std::vector<float> bias;  // Or empty, for zeros.
};

}  // namespace rondo
