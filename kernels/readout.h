// What a language model gives back for a run of tokens, and how it chooses a token itself.
#pragma once

#include <cstdint>

namespace rondo {

// Operators and layers have only kOutput.
enum class Readout : uint8_t {
  kOutput,            // Each token's output: of a language model, its final hidden state.
  kNone,              // Nothing.
  kLastLogits,        // fp32 logits of the token that would follow the run.
  kLogProbabilities,  // For each token, in fp32, its log-probability given those before it.
};

// Picks a token from logits:
//
//   1. A temperature of 0 takes the largest logit, and among equals the lowest id.
//   2. top_k keeps the logits that are at least the k-th largest.
//   3. With weights exp((logit - largest) / temperature), top_p keeps the logits that are at least
//      the greatest threshold whose tokens hold that share of the weight left by step 2.
//   4. The token is the first, in order of id, at which the running sum of the kept weights exceeds
//      `uniform` times their total.
//
// A logit that is NaN counts as minus infinity, and the result is always a valid id.
struct Sampling {
  float temperature = 0;
  int32_t top_k = 0;  // 0 keeps all.
  float top_p = 1;    // In (0, 1].
  float uniform = 0;  // In [0, 1).
};

// What a run that samples writes as its output.
struct SampledToken {
  int32_t id;
  float log_probability;  // By the model itself, whatever the Sampling.
};

}  // namespace rondo
