#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "kernels/attention.h"
#include "kernels/dtype.h"
#include "server/backend/page_counts.h"
#include "server/backend/state_layout.h"

namespace rondo {

// As much of a model's pages as a file must know. kernels/page.h describes a page.
struct PageLayout {
  static PageLayout Of(const StateLayout& state);

  // The layout of the same model's pages in another dtype.
  PageLayout As(DType other) const { return {other, layers}; }

  // How many pages a state has at this position, if its last `draft_tokens` can be taken back.
  PageCounts At(uint64_t position, int draft_tokens) const;

  bool empty() const { return layers.empty(); }
  int64_t elements() const;
  int64_t bytes() const { return elements() * SizeOf(dtype); }

  // Zeroes the rows of the session's page `index` that lie at or past `position`. They may hold the
  // values of a session that had the page before, so they must never leave the process.
  void ClearStaleRows(int64_t position, int64_t index, std::byte* page) const;

  // Converts the page at `from` to this layout's dtype. Fails with OUT_OF_RANGE if a converted
  // value is not finite.
  absl::Status Convert(DType from_dtype, const std::byte* from, std::byte* page) const;

  DType dtype = DType::kFp32;
  std::vector<AttentionSpec> layers;
};

}  // namespace rondo
