#include "server/model/linear.h"

namespace rondo {

Linear Linear::Rows(int first, int count) const {
  Linear part = {.weight = weight.Rows(first, count)};
  if (!bias.empty() && part.rows() > 0) {
    part.bias.assign(&bias[first], &bias[first] + part.rows());
  }
  return part;
}

void Linear::Append(const Linear& other) {
  if (other.rows() == 0) return;
  if (!other.bias.empty()) {
    bias.resize(rows());
    bias.insert(bias.end(), other.bias.begin(), other.bias.end());
  }
  weight.columns = other.weight.columns;
  weight.blocks.insert(weight.blocks.end(), other.weight.blocks.begin(), other.weight.blocks.end());
  if (!bias.empty()) bias.resize(rows());
}

}  // namespace rondo
