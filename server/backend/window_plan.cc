#include "server/backend/window_plan.h"

#include <utility>

namespace rondo {

WindowPlan::WindowPlan(const WindowRing& ring, std::span<const TokenRun> runs, Slot scratch)
    : ring_(ring), next_scratch_(static_cast<int64_t>(scratch)) {
  if (ring.empty()) return;
  for (const TokenRun& run : runs) Add(run);
}

WindowPlan::Table WindowPlan::TableOf(size_t run) const {
  const Range& range = ranges_[run];
  return {range.first_page, std::span(pages_).subspan(range.begin, range.count)};
}

// A ring has two pages beyond the window, and they cover the partial pages at both ends of a run.
// So a run takes at most one page of scratch for each kPageTokens of its tokens.
void WindowPlan::Add(const TokenRun& run) {
  const int64_t first = ring_.FirstSeenPage(run.position);
  const int64_t end = run.write_slot == kNoSlot ? first : PagesFor(run.position + run.num_tokens);
  const size_t begin = pages_.size();
  ranges_.push_back({first, begin, static_cast<size_t>(end - first)});

  for (int64_t page = first; page < end; ++page) {
    const Page place = end - page <= ring_.pages()
                           ? ring_.PageOf(run.write_slot, page)
                           : Page{std::exchange(next_scratch_, next_scratch_ + ring_.page_bytes)};
    pages_.push_back(place);
    if (page < PagesFor(run.position)) AddCopy(ring_.PageOf(run.read_slot, page), place, before_);
  }
  for (const auto& [tokens, slot] : run.checkpoints) {
    const int64_t position = run.position + tokens;
    for (int64_t page = ring_.FirstSeenPage(position); page < PagesFor(position); ++page) {
      AddCopy(pages_[begin + page - first], ring_.PageOf(slot, page), after_);
    }
  }
}

// Neighbouring pages go in one copy.
void WindowPlan::AddCopy(Page from, Page to, std::vector<PoolCopy>& copies) const {
  if (from == to) return;
  const PoolCopy copy = {static_cast<int64_t>(from), static_cast<int64_t>(to), ring_.page_bytes};
  PoolCopy* last = copies.empty() ? nullptr : &copies.back();
  if (last != nullptr && last->from + last->bytes == copy.from &&
      last->to + last->bytes == copy.to) {
    last->bytes += copy.bytes;
  } else {
    copies.push_back(copy);
  }
}

}  // namespace rondo
