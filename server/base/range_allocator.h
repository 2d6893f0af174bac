#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"

namespace rondo {

// Divides the offsets [0, capacity) into ranges: best fit, and free neighbours merge. It touches no
// memory, so it serves the device's pool as well as the host's staging. Not thread-safe.
class RangeAllocator {
 public:
  // Every offset is a multiple of `alignment`: sizes are rounded up to it, and the capacity down.
  RangeAllocator(int64_t capacity, int64_t alignment);

  // The offset of a new range, unless no free range is long enough. Requires size > 0.
  std::optional<int64_t> Allocate(int64_t size);
  // The same, but from the end of the last gap that is long enough.
  std::optional<int64_t> AllocateLast(int64_t size);
  bool CanAllocate(int64_t size) const;

  // Requires a whole range from Allocate or AllocateLast.
  void Free(int64_t offset, int64_t size);

  int64_t capacity() const { return capacity_; }
  int64_t used() const { return used_; }
  int64_t unused() const { return capacity_ - used_; }

 private:
  void AddGap(int64_t offset, int64_t size);
  void RemoveGap(int64_t offset, int64_t size);

  const int64_t alignment_;
  const int64_t capacity_;
  int64_t used_ = 0;
  absl::btree_map<int64_t, int64_t> gap_size_at_;
  absl::btree_set<std::pair<int64_t, int64_t>> gaps_by_size_;  // Size, then offset.
};

}  // namespace rondo
