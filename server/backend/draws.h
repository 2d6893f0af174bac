// The tokens that a run of a language model draws, after it has consumed its own.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/readout.h"

namespace rondo {

// The tokens that a grammar allows. Other threads work them out while the run's stages go on.
class TokenMasks {
 public:
  virtual ~TokenMasks() = default;

  // Waits for a draw's mask, in which bit `id % 32` of word `id / 32` is set if that token is
  // allowed. A back end calls it as late as it can, and never on the thread that starts jobs.
  virtual std::span<const uint32_t> Wait(int draw) = 0;
};

// Draw i is the token that follows the run's first `num_tokens - count + 1 + i` tokens. So the last
// draw follows the whole run, and the earlier ones tell whether its guessed tokens were right.
//
// A draw is a function of the logits, of these rules, and of the random number that the seed gives
// for the drawn token's position. A lone step would draw the same.
struct Draws {
  int32_t count = 0;  // At most kMaxDecodeTokens, and more than 1 only in a draft.
  Sampling sampling;
  uint64_t seed = 0;
  int32_t top_tokens = 0;  // How many of ScoredToken::top to write.

  // As of the first draw, each id once. For later draws, the run's tokens in between count as
  // drawn too, and so does a run's `drawn` token. Empty without penalties.
  std::span<const SeenToken> seen;
  std::span<const LogitBias> biases;  // Each id once.
  // The first `banned_draws` draws cannot be any of `banned`.
  std::span<const int32_t> banned;
  int32_t banned_draws = 0;
  TokenMasks* masks = nullptr;

  ScoredToken* output = nullptr;  // `count` of them, in staging memory.
};

}  // namespace rondo
