// Which of a session's pages its state holds.
//
// If every attention layer has a sliding window, a state drops the pages that no later token can
// see, and so stops growing. With `window_pages` of 2, at position 300:
//
//   page of the session   0    1    2    3    4
//   page of the state               0    1    2
//                         dropped   sealed    tail
//
// Lists of a state's pages, in any tier or file, count from the first that it holds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/attention.h"
#include "kernels/page.h"

namespace rondo {

// A save or an export copies a whole window at once, so a longer one is treated as none.
inline constexpr int kMaxWindowTokens = 8192;

// How many pages before its own a token can see in any of these layers, or 0 for all of them.
constexpr int64_t WindowPages(std::span<const AttentionSpec> layers) {
  int64_t pages = 0;
  for (const AttentionSpec& layer : layers) {
    if (layer.window == 0 || layer.window > kMaxWindowTokens) return 0;
    pages = std::max({pages, PagesFor(layer.window - 1), int64_t{1}});
  }
  return pages;
}

struct PageCounts {
  static constexpr PageCounts At(int64_t position, int64_t rewindable_tokens,
                                 int64_t window_pages) {
    const int64_t sealed = SealedPages(position, rewindable_tokens);
    const int64_t dropped = window_pages == 0 ? 0 : std::max<int64_t>(sealed - window_pages, 0);
    return {.dropped = dropped,
            .held = PagesFor(position) - dropped,
            .sealed = sealed - dropped,
            .streamed = window_pages == 0 ? sealed : 0};
  }

  int64_t dropped = 0;
  int64_t held = 0;
  int64_t sealed = 0;  // The first so many of those held.
  // A save or an export copies the first so many a part at a time, while the session carries on,
  // and the rest together with the slot. Pages of a window could be dropped meanwhile, so none of
  // them is streamed.
  int64_t streamed = 0;
};

// The most pages that are not streamed.
constexpr int64_t MostPagesWithSlot(int64_t window_pages) { return window_pages + kMaxTailPages; }

}  // namespace rondo
