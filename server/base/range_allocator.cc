#include "server/base/range_allocator.h"

#include <algorithm>
#include <iterator>

#include "kernels/round_up.h"

namespace rondo {

RangeAllocator::RangeAllocator(int64_t capacity, int64_t alignment)
    : alignment_(alignment), capacity_(capacity - capacity % alignment) {
  AddGap(0, capacity_);
}

std::optional<int64_t> RangeAllocator::Allocate(int64_t size) {
  size = RoundUp(size, alignment_);
  const auto fit = gaps_by_size_.lower_bound({size, 0});
  if (fit == gaps_by_size_.end()) return std::nullopt;
  const auto [gap_size, offset] = *fit;
  RemoveGap(offset, gap_size);
  AddGap(offset + size, gap_size - size);
  used_ += size;
  return offset;
}

std::optional<int64_t> RangeAllocator::AllocateLast(int64_t size) {
  size = RoundUp(size, alignment_);
  if (!CanAllocate(size)) return std::nullopt;
  const auto [offset, gap_size] =
      *std::find_if(gap_size_at_.rbegin(), gap_size_at_.rend(),
                    [size](const auto& gap) { return gap.second >= size; });
  RemoveGap(offset, gap_size);
  AddGap(offset, gap_size - size);
  used_ += size;
  return offset + gap_size - size;
}

bool RangeAllocator::CanAllocate(int64_t size) const {
  return !gaps_by_size_.empty() && gaps_by_size_.rbegin()->first >= size;
}

void RangeAllocator::Free(int64_t offset, int64_t size) {
  size = RoundUp(size, alignment_);
  used_ -= size;
  int64_t begin = offset;
  int64_t end = offset + size;
  if (const auto after = gap_size_at_.find(end); after != gap_size_at_.end()) {
    end += after->second;
    RemoveGap(after->first, after->second);
  }
  if (const auto next = gap_size_at_.lower_bound(begin); next != gap_size_at_.begin()) {
    const auto [before_offset, before_size] = *std::prev(next);
    if (before_offset + before_size == begin) {
      begin = before_offset;
      RemoveGap(before_offset, before_size);
    }
  }
  AddGap(begin, end - begin);
}

void RangeAllocator::AddGap(int64_t offset, int64_t size) {
  if (size == 0) return;
  gap_size_at_.emplace(offset, size);
  gaps_by_size_.emplace(size, offset);
}

void RangeAllocator::RemoveGap(int64_t offset, int64_t size) {
  gap_size_at_.erase(offset);
  gaps_by_size_.erase({size, offset});
}

}  // namespace rondo
