// Where the attention layers with a sliding window keep their keys and values.
//
// They are not in the session's pages, but in a ring of pages within its slot, so they never grow.
// A ring's page is laid out like any other (kernels/page.h), for just these layers, and the kernels
// cannot tell the two apart. With a window of 128 tokens, at position 340:
//
//   tokens of the session   192..255   256..319   320..340   (next)
//   page of the session         3          4          5         6
//   page of the ring            3          0          1         2
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/page.h"
#include "kernels/slot.h"

namespace rondo {

struct WindowRing {
  constexpr bool empty() const { return page_bytes == 0; }

  // The ring is longer than the window, so that a decode or a draft overwrites nothing that its
  // first token sees. A draft can therefore be taken back.
  constexpr int64_t pages() const { return window_pages + kMaxTailPages; }
  constexpr int64_t bytes() const { return pages() * page_bytes; }

  // The first page of the session that a token at this position, or a later one, can attend to.
  constexpr int64_t FirstSeenPage(int64_t position) const {
    return std::max<int64_t>(position / kPageTokens - window_pages, 0);
  }

  // Where a slot keeps a page of its session.
  constexpr Page PageOf(Slot slot, int64_t page) const {
    return Page{static_cast<int64_t>(slot) + offset + page % pages() * page_bytes};
  }

  int64_t offset = 0;  // In bytes, from the start of the slot.
  int64_t page_bytes = 0;
  int64_t window_pages = 0;  // The longest window of any layer, in pages.
};

// Consecutive tokens of one layer in a slot's ring. Their canonical form is fp32, as [tokens,
// heads, head_dim], with zeros for any that would precede the session's first.
struct RingTokens {
  static constexpr int64_t kNoToken = -1;

  constexpr int64_t token_floats() const { return int64_t{heads} * head_dim; }

  // Where a head of a token lies, in bytes from the start of the pool, or kNoToken.
  constexpr int64_t OffsetOf(int64_t token, int head) const {
    const int64_t position = first_position + token;
    if (position < 0) return kNoToken;
    const int64_t row = int64_t{head} * kPageTokens + position % kPageTokens;
    return static_cast<int64_t>(ring.PageOf(slot, position / kPageTokens)) + layer_offset +
           row * head_dim * SizeOf(dtype);
  }

  WindowRing ring;
  Slot slot;
  DType dtype;
  int64_t layer_offset;  // In bytes, from the start of each page.
  int heads;             // Those of the keys, and then those of the values.
  int head_dim;
  int64_t first_position;
  int64_t tokens;
};

}  // namespace rondo
