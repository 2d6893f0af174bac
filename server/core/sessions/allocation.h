// The memory allocated to a session's state. server/core/state hands it out.
#pragma once

#include <cstdint>
#include <iterator>
#include <optional>
#include <vector>

#include "kernels/page.h"
#include "kernels/slot.h"
#include "server/backend/backend.h"

namespace rondo {

// Space to offload one state of up to `pages` pages, in the host tier or on the disk. While a state
// outgrows one tier and moves to the other, it has space in both.
struct Reservation {
  bool fits_on_host() const { return host_slot && std::ssize(host_pages) >= pages; }

  int model = 0;
  int64_t pages = 0;
  std::optional<int64_t> host_slot;  // Offsets in the host tier.
  std::vector<int64_t> host_pages;
  int64_t disk_bytes = 0;
};

struct Allocation {
  bool has_room() const { return pinned || reservation; }

  int model = 0;

  Slot slot = kNoSlot;
  std::vector<Page> pages;  // For its committed tokens, and then for its current work.
  Slot scratch = kNoSlot;   // Where a prefill builds the next state.
  // A prefill that starts with a rewind writes to copies of the pages that hold the rewound tokens,
  // so that they survive an abort. It runs on `pages_with_copies`.
  std::vector<PageCopy> copies;
  std::vector<Page> pages_with_copies;

  // False for a generation without a session, which has no room until it is pinned.
  bool evictable = true;
  // An evictable session is pinned to the device, or has a reservation below it, or both, unless it
  // is in Context::awaiting_cache.
  bool pinned = false;
  std::optional<Reservation> reservation;
};

}  // namespace rondo
