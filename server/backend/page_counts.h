#pragma once

#include <cstdint>

#include "kernels/page.h"

namespace rondo {

// How many pages a state has. kernels/page.h defines the sealed ones and the tail.
struct PageCounts {
  static constexpr PageCounts At(int64_t position, int64_t rewindable_tokens) {
    return {.held = PagesFor(position), .sealed = SealedPages(position, rewindable_tokens)};
  }

  int64_t held = 0;  // Sealed pages and tail pages together.
  // A save or an export copies the sealed pages a part at a time, while the session carries on.
  // It copies the rest, which are the tail, together with the slot.
  int64_t sealed = 0;
};

}  // namespace rondo
