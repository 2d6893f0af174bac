#include "server/model/linear.h"

#include <algorithm>

namespace rondo {

Linear Linear::Rows(int first, int count) const {
  Linear part = {.weight = {.columns = weight.columns}};
  int64_t start = 0;
  for (const Matrix::Block& block : weight.blocks) {
    const int64_t begin = std::max<int64_t>(first, start);
    const int64_t end = std::min<int64_t>(first + count, start + block.rows);
    if (begin < end) {
      const int64_t skipped = (begin - start) * weight.columns * SizeOf(block.dtype);
      part.weight.blocks.push_back(
          {end - begin, block.dtype, block.data == nullptr ? nullptr : block.data + skipped});
      if (!bias.empty()) part.bias.insert(part.bias.end(), &bias[begin], bias.data() + end);
    }
    start += block.rows;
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
