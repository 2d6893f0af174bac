#include "server/store/page_layout.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "kernels/page.h"

namespace rondo {

PageLayout PageLayout::Of(const StateLayout& state) {
  PageLayout layout{.dtype = state.page_dtype()};
  for (const StateLayout::KvCache& cache : state.kv_caches()) {
    if (cache.spec.window == 0) layout.layers.push_back(cache.spec);
  }
  return layout;
}

PageCounts PageLayout::At(uint64_t position, int draft_tokens) const {
  if (empty()) return {};
  return PageCounts::At(static_cast<int64_t>(position), draft_tokens);
}

int64_t PageLayout::elements() const {
  int64_t count = 0;
  for (const AttentionSpec& layer : layers) {
    count += int64_t{layer.cached_heads()} * kPageTokens * layer.head_dim;
  }
  return count;
}

void PageLayout::ClearStaleRows(int64_t position, int64_t index, std::byte* page) const {
  const int64_t used_rows = position - index * kPageTokens;
  if (used_rows >= kPageTokens) return;
  for (const AttentionSpec& layer : layers) {
    const int64_t row_bytes = layer.head_dim * SizeOf(dtype);
    for (int head = 0; head < layer.cached_heads(); ++head) {  // Of the keys, then of the values.
      std::fill(page + used_rows * row_bytes, page + kPageTokens * row_bytes, std::byte{0});
      page += kPageTokens * row_bytes;
    }
  }
}

absl::Status PageLayout::Convert(DType from_dtype, const std::byte* from, std::byte* page) const {
  const int64_t count = elements();
  ConvertElements(from_dtype, from, dtype, page, count);
  for (int64_t index = 0; index < count; ++index) {
    if (std::isfinite(LoadElement(dtype, page, index))) continue;
    return absl::OutOfRangeError(absl::StrCat("a page in ", NameOf(from_dtype), " has the value ",
                                              LoadElement(from_dtype, from, index),
                                              ", which is not finite in ", NameOf(dtype)));
  }
  return absl::OkStatus();
}

}  // namespace rondo
