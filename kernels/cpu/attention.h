// The Attend stage of kernels/network.h, in two passes over a batch: first StoreToken for every
// token, and then AttendPart for every part. The calls of one pass may run on different threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/stages.h"
#include "kernels/network.h"
#include "kernels/page.h"

namespace rondo::cpu {

// Consecutive tokens of one session, in one attention layer.
struct AttentionRun {
  const Attend& stage;
  Rows rows;                    // From the run's first token on.
  int num_tokens;               // May be 0.
  int64_t position;             // Of the first token, in its session.
  std::span<const Page> pages;  // Enough for the last token.
  int64_t first_page = 0;       // The session's page at pages[0]. No token sees an earlier one.
  std::byte* cache;             // The pool's address, plus the layer's offset within a page.
};

// Normalises and rotates a token's query in place, and adds its key and value to its page.
void StoreToken(const AttentionRun& run, int token);

// A part is a few of the queries that share one key head. A query's bits depend only on its own
// values, its position and the keys and values that it sees.
int NumParts(const AttentionRun& run);
void AttendPart(const AttentionRun& run, int part, std::vector<float>& scratch);

}  // namespace rondo::cpu
