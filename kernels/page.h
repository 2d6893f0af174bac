// Where a session's keys and values live in the pool.
//
// A state is a slot of fixed size (kernels/slot.h) and a list of pages. Page i has the keys and
// values of tokens 64 i to 64 i + 63, for every full attention layer, in the network's dtype. Each
// has its own offset in the page, and there lie
//
//   keys    [key_heads, kPageTokens, head_dim]    already normalised and rotated
//   values  [key_heads, kPageTokens, head_dim]    absent in latent attention
//
// A layer with a sliding window has its pages within the slot instead: see kernels/window_ring.h.
//
// Rows past a session's last token may hold anything, NaN included. Kernels must leave them out by
// selection, and not by a product with zero.
#pragma once

#include <cstdint>

#include "kernels/segment.h"

namespace rondo {

// Like a slot, a page is named by its offset in bytes from the start of the pool. That offset, its
// size and each layer's offset within it are multiples of kSlotAlignment.
enum class Page : int64_t {};

inline constexpr int kPageTokens = 64;

constexpr int64_t PagesFor(int64_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

// A page is sealed once it is full and no rewind can reach into it. It then never changes, so forks
// share it and a save writes it once. The pages after the sealed ones are the state's tail.
constexpr int64_t SealedPages(int64_t tokens, int64_t rewindable_tokens) {
  return (tokens - rewindable_tokens) / kPageTokens;
}

// A draft can straddle the end of a page.
inline constexpr int kMaxTailPages = 2;
static_assert(kMaxDecodeTokens <= kPageTokens);

}  // namespace rondo
