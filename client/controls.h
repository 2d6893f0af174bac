// What steers a generation. proto/rondo/v1/rondo.proto has the rules.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rondo::client {

// A member that is not set takes the model's `default_sampling`, unless the temperature is set to
// 0. The same state, settings and seed always draw the same tokens.
struct Sampling {
  std::optional<float> temperature;  // 0 takes the likeliest token.
  std::optional<uint32_t> top_k;     // 0 keeps all.
  std::optional<float> top_p;
  // If unset, each request gets a random seed, which its retries share.
  std::optional<uint64_t> seed;
  std::optional<float> min_p;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<float> repetition_penalty;
};

// A real-valued member of Sampling. Its place on the wire, its check and its flag in the command
// all follow from its row below.
struct SamplingOption {
  std::string_view name;  // In rondo.v1.Sampling.
  std::optional<float> Sampling::* member;
  float min;
  float max;
  std::string_view rule;  // The range, in words.
  std::string_view help;
};

inline constexpr SamplingOption kSamplingOptions[] = {
    {"temperature", &Sampling::temperature, 0, std::numeric_limits<float>::max(),
     "finite and at least 0", "0 takes the likeliest token"},
    {"top_p", &Sampling::top_p, std::numeric_limits<float>::denorm_min(), 1,
     "above 0 and at most 1", "Draw among the likeliest tokens with this share of the probability"},
    {"min_p", &Sampling::min_p, 0, 1, "from 0 to 1",
     "Draw among the tokens at least this many times as likely as the likeliest"},
    {"presence_penalty", &Sampling::presence_penalty, -2, 2, "from -2 to 2",
     "Taken from the logit of each token drawn so far"},
    {"frequency_penalty", &Sampling::frequency_penalty, -2, 2, "from -2 to 2",
     "Likewise, for each time that it was drawn"},
    {"repetition_penalty", &Sampling::repetition_penalty, 0.01F, 100, "from 0.01 to 100",
     "Above 1, discourages the prompt's tokens and those drawn so far"},
};

// Text that a generation must produce.
struct Grammar {
  bool operator==(const Grammar&) const = default;

  enum class Kind { kJsonSchema, kRegex, kEbnf, kStructuralTag, kJsonObject, kChoice };

  Kind kind = Kind::kJsonSchema;
  std::string text;                  // For the first four kinds.
  std::vector<std::string> options;  // For kChoice.
  std::string after;  // Unless empty, the grammar starts only after this text, such as "</think>".
};

struct Controls {
  bool operator==(const Controls&) const = default;

  // The token that completes one of these is the last. They and a grammar need `has_tokenizer`.
  std::vector<std::string> stop_strings;
  uint64_t min_tokens = 0;              // Nothing but the context's end stops it sooner.
  std::map<int32_t, float> logit_bias;  // By token id, from -100 to 100.
  std::optional<Grammar> grammar;
  uint32_t top_tokens = 0;  // Reports this many of the likeliest beside each token. At most 20.
  // If set, reports the prompt's log-probabilities, with this many of the likeliest tokens at each
  // place. Only without a session.
  std::optional<uint32_t> prompt_top_tokens;
};

}  // namespace rondo::client
