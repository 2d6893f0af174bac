// What a language model gives back for a run of tokens, and how it chooses a token itself.
#pragma once

#include <cstdint>
#include <limits>

namespace rondo {

// Operators and layers have only kOutput.
enum class Readout : uint8_t {
  kOutput,            // Each token's output: of a language model, its final hidden state.
  kNone,              // Nothing.
  kLastLogits,        // fp32 logits of the token that would follow the run.
  kLogProbabilities,  // For each token, in fp32, its log-probability given those before it.
  kScoredTokens,      // For each token, a ScoredToken with all kMaxTopTokens alternatives.
};

// What becomes of one row of logits.
enum class PredictionKind : int32_t {
  kLogits,          // It is copied out.
  kLogProbability,  // A given token's.
  kScore,           // A given token's ScoredToken.
  kDraw,            // A drawn token's ScoredToken.
};

// The random number behind the token at a position, in [0, 1). Users rely on a seed giving the same
// tokens from one release to the next, so this function must never change.
constexpr float UniformAt(uint64_t seed, int64_t position) {
  const auto mix = [](uint64_t bits) {  // The output function of SplitMix64.
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  };
  // The seed is mixed first, or some seeds would give each other's numbers a few positions later.
  const uint64_t bits = mix(mix(seed) + (static_cast<uint64_t>(position) + 1) * 0x9e3779b97f4a7c15);
  return static_cast<float>(bits >> 40) * 0x1p-24F;
}

// Picks a token from logits, in vLLM's order:
//
//   1. Biases are added. The logit of a SeenToken is divided by repetition_penalty, or multiplied
//      if it is negative. If it has been drawn, it then loses presence_penalty, and
//      frequency_penalty for each time. Tokens that are banned or outside a mask are dropped.
//   2. A temperature of 0 takes the largest logit, and among equals the lowest id.
//   3. With weights exp((logit - largest) / temperature), min_p keeps those of at least min_p.
//   4. top_k keeps the logits that are at least the k-th largest.
//   5. top_p keeps the fewest tokens that hold that share of the weight that is left: the largest
//      logits, and among equals the lowest ids.
//   6. The token is the first, in order of id, at which the running sum of the kept weights exceeds
//      UniformAt its position times their total.
struct Sampling {
  float temperature = 0;
  int32_t top_k = 0;  // 0 keeps all.
  float top_p = 1;    // In (0, 1].
  float min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
};

// A token that the penalties apply to.
struct SeenToken {
  int32_t id;
  int32_t times_drawn;  // 0 if it is only in the prompt.
};

struct LogitBias {
  int32_t id;
  float bias;
};

struct SampledToken {
  int32_t id;
  float log_probability;  // From the raw logits, whatever the Sampling.
};

// As a drawn id: the logits were not all finite, or no token was allowed.
inline constexpr int32_t kNoToken = -1;
// Any token of logits that are not all finite, and a rank past the end of the vocabulary.
inline constexpr SampledToken kUnscored = {kNoToken, std::numeric_limits<float>::quiet_NaN()};

inline constexpr int kMaxTopTokens = 20;

// A token, and the top tokens at its position by the raw logits: the likeliest first, and among
// equals the lowest id. Only as many are written as were asked for.
struct ScoredToken {
  SampledToken token;
  SampledToken top[kMaxTopTokens];
};

}  // namespace rondo
