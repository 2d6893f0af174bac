// The wire's messages about sessions, as plain structs. proto/rondo/v1/rondo.proto has their rules.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/controls.h"
#include "client/tensor.h"

namespace rondo::client {

enum class Tier { kUnknown, kDevice, kHost, kDisk };

struct SessionInfo {
  uint64_t epoch = 0;  // 0 for a session that is not open yet.
  int64_t position = 0;
  int64_t queued_tokens = 0;
  int64_t rewindable_tokens = 0;
  std::string model;
  std::string id;
  Tier tier = Tier::kUnknown;
  std::optional<int64_t> saved_position;  // Where a crash of the server would leave it.
  bool kept = false;                      // It never expires.
  bool generating = false;
  bool rolled_back = false;  // A crash took it back to its last save, and it has not moved since.
};

// What an append to a language model gives back. Other models take only kNone.
enum class Readout { kNone, kLogits, kLogProbabilities, kHidden };

struct SharedBatch;

// The rows of a batch that are one append's.
struct SharedRows {
  const SharedBatch* batch = nullptr;
  int64_t first = 0;
  int64_t count = 0;
};

struct SessionAppend {
  int64_t tokens() const { return CountTokens(inputs) + std::ssize(token_ids) + shared.count; }

  std::string model;
  std::string session;
  bool open = false;
  uint64_t epoch = 0;
  int64_t position = 0;
  std::string request_id;
  std::vector<TensorView> inputs;
  std::span<const int32_t> token_ids;  // What a language model takes in place of `inputs`.
  bool draft = false;
  int64_t rewind = 0;
  Readout readout = Readout::kNone;
  SharedRows shared;
  double effort = 0;  // See EffortOf. The appends of a message add theirs up.
};

struct SessionRewind {
  std::string model;
  std::string session;
  uint64_t epoch = 0;
  int64_t position = 0;
  std::string request_id;
  int64_t tokens = 0;
};

struct SessionFork {
  std::string model;
  std::string session;
  uint64_t epoch = 0;
  int64_t position = 0;
  std::string request_id;
  std::string child;
};

struct AppendResult {
  absl::Status status;  // A call that fails as a whole gives its status to each of its appends.
  uint64_t epoch = 0;
  int64_t position = 0;
  std::vector<Tensor> outputs;
  bool replayed = false;
  int64_t cached_tokens = 0;  // Tokens that came from the prefix cache.
};

// With an empty `session` it starts from nothing, and leaves nothing behind.
struct SessionGenerate {
  std::string model;
  std::string session;
  bool open = false;
  uint64_t epoch = 0;
  int64_t position = 0;
  std::string request_id;
  std::span<const int32_t> prompt;
  int64_t max_tokens = 0;
  Sampling sampling;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  Controls controls;
  int64_t skip_tokens = 0;
  double effort = 0;  // Of the prompt: see EffortOf.
};

// With kStopToken, the last token is a stop token or completes a stop string.
enum class Finish { kUnfinished, kStopToken, kLength, kContextFull };

// The likeliest tokens at one position, the likeliest first, before any sampling option applies.
struct TopTokens {
  bool operator==(const TopTokens&) const = default;

  std::vector<int32_t> token_ids;
  std::vector<float> log_probabilities;
};

// Consecutive tokens of one generation, all of which the session's state holds.
struct Drawn {
  std::vector<int32_t> token_ids;
  std::vector<float> log_probabilities;  // From the raw logits, before any sampling option.
  Finish finish = Finish::kUnfinished;
  uint64_t epoch = 0;
  int64_t position = 0;  // The session's position after these tokens.

  std::vector<TopTokens> top_tokens;  // One for each token, if they were asked for.
  std::string stop_string;            // The one that ended the generation, if one did.
  int64_t cached_tokens = 0;          // Prompt tokens that came from the prefix cache.
  // With the first tokens, if they were asked for: one for each token of the prompt.
  std::vector<float> prompt_log_probabilities;
  std::vector<TopTokens> prompt_top_tokens;
};

// Drops all but the last so many tokens.
void KeepLast(Drawn& drawn, int64_t tokens);

struct LatestGeneration {
  SessionInfo session;
  std::string request_id;  // Empty if the session has never generated.
  Drawn drawn;             // From its first token on. The epoch is the session's.
};

// 96 random bits, as 24 characters.
std::string NewRequestId();

}  // namespace rondo::client
