#include "client/tensor.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace rondo::client {

std::vector<TensorView> ViewsOf(std::span<const Tensor> tensors) {
  std::vector<TensorView> views(tensors.size());
  std::ranges::transform(tensors, views.begin(), &Tensor::view);
  return views;
}

int64_t CountTokens(std::span<const TensorView> tensors) {
  return tensors.empty() || tensors.front().shape.empty() ? 0 : tensors.front().shape.front();
}

std::vector<TensorView> SliceTokens(std::span<const TensorView> tensors, int64_t first,
                                    int64_t count) {
  std::vector<TensorView> slices(tensors.begin(), tensors.end());
  for (TensorView& slice : slices) {
    int64_t& tokens = slice.shape.front();
    const int64_t token_bytes = tokens == 0 ? 0 : std::ssize(slice.data) / tokens;
    slice.data = slice.data.subspan(first * token_bytes, count * token_bytes);
    tokens = count;
  }
  return slices;
}

std::string DescribeType(DType dtype, std::span<const int64_t> shape) {
  return absl::StrCat(NameOf(dtype), " [", absl::StrJoin(shape, ", "), "]");
}

}  // namespace rondo::client
