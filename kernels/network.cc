#include "kernels/network.h"

#include <algorithm>

namespace rondo {

int64_t Matrix::rows() const {
  int64_t rows = 0;
  for (const Block& block : blocks) rows += block.rows;
  return rows;
}

void ReadRows(const Matrix& matrix, int64_t first, int64_t count, DType dtype,
              std::span<std::byte> out) {
  for (const Matrix::Block& block : matrix.blocks) {
    const int64_t skipped = std::min(first, block.rows);
    const int64_t rows = std::min(count, block.rows - skipped);
    const int64_t elements = rows * matrix.columns;
    const std::span<std::byte> part = out.first(elements * SizeOf(dtype));
    if (block.data == nullptr) {
      std::ranges::fill(part, std::byte{0});
    } else {
      ConvertElements(block.dtype, block.data + skipped * matrix.columns * SizeOf(block.dtype),
                      dtype, part.data(), elements);
    }
    first -= skipped;
    count -= rows;
    out = out.subspan(part.size());
  }
}

int64_t WeightBytes(const Network& network) {
  int64_t elements = 0;
  const auto add = [&](const Matrix& matrix) { elements += matrix.rows() * matrix.columns; };
  for (const Stage& stage : network.stages) {
    if (const auto* project = std::get_if<Project>(&stage)) add(project->weight);
  }
  if (const auto& vocabulary = network.vocabulary) {
    add(vocabulary->embedding);
    if (vocabulary->head != vocabulary->embedding) add(vocabulary->head);
  }
  return elements * SizeOf(network.dtype);
}

}  // namespace rondo
