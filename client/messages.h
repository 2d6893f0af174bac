// The wire's messages about sessions, as plain structs. proto/rondo/v1/rondo.proto has their rules.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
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
};

// The same state, settings and seed always draw the same tokens.
struct Sampling {
  float temperature = 0;  // 0 takes the likeliest token.
  uint32_t top_k = 0;     // 0 keeps all.
  float top_p = 1;
  std::optional<uint64_t> seed;  // With none, each request draws anew, and its retries alike.
};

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
  int64_t skip_tokens = 0;
  double effort = 0;  // Of the prompt: see EffortOf.
};

enum class Finish { kUnfinished, kStopToken, kLength, kContextFull };

// Consecutive tokens of one generation, all of which the session's state holds.
struct Drawn {
  std::vector<int32_t> token_ids;
  std::vector<float> log_probabilities;  // By the model itself, whatever the sampling.
  Finish finish = Finish::kUnfinished;
  uint64_t epoch = 0;
  int64_t position = 0;  // Just past them.
};

struct LatestGeneration {
  SessionInfo session;
  std::string request_id;  // Empty if the session has never generated.
  Drawn drawn;             // From its first token on. The epoch is the session's.
};

// 96 random bits, as 24 characters.
std::string NewRequestId();

}  // namespace rondo::client
