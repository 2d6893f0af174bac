#include "kernels/cpu/product.h"

#include <cblas.h>

#include <algorithm>
#include <mutex>

#include "kernels/round_up.h"

namespace rondo::cpu {
namespace {

constexpr int64_t kPartRows = 128;

int64_t RowsOf(const Product& product) { return std::ssize(product.weights) / product.columns; }

}  // namespace

int64_t NumParts(const Product& product) {
  return product.in.empty() ? 0 : CeilDiv(RowsOf(product), kPartRows);
}

void MultiplyPart(const Product& product, int64_t part) {
  // The callers already fill the cores.
  static std::once_flag once;
  std::call_once(once, openblas_set_num_threads, 1);

  const int64_t columns = product.columns;
  const int64_t pitch = RowsOf(product);
  const int64_t first = part * kPartRows;
  const int64_t rows = std::min(kPartRows, pitch - first);
  const int64_t tokens = std::ssize(product.in) / columns;
  const float* weights = &product.weights[first * columns];
  if (tokens > 1 && !product.same_bits) {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, tokens, rows, columns, 1,
                product.in.data(), columns, weights, columns, 0, &product.out[first], pitch);
    return;
  }
  for (int64_t token = 0; token < tokens; ++token) {
    cblas_sgemv(CblasRowMajor, CblasNoTrans, rows, columns, 1, weights, columns,
                &product.in[token * columns], 1, 0, &product.out[token * pitch + first], 1);
  }
}

}  // namespace rondo::cpu
