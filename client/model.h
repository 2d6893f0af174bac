// What a server says about itself and its models.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/messages.h"
#include "client/tensor.h"

namespace rondo::client {

struct TensorInfo {
  int64_t bytes() const;  // Of `shape`.

  std::string name;
  DType dtype = DType::kFp32;
  std::vector<int64_t> shape;  // For inputs and outputs, of one token.
  std::optional<float> min;    // Inclusive bounds on an input's values.
  std::optional<float> max;
};

struct ModelInfo {
  bool is_language_model() const { return kind == "language_model"; }

  std::string name;
  std::string kind;
  std::string family;
  std::vector<TensorInfo> inputs;   // None for a language model, which takes token ids.
  std::vector<TensorInfo> outputs;  // For a language model, one for each Readout but kNone.
  std::vector<TensorInfo> state;    // Without the keys and values of attention.
  int64_t max_append_tokens = 0;
  int64_t max_draft_tokens = 0;  // 0 if drafts are off.
  int64_t session_capacity = 0;  // On the device.
  int64_t live_sessions = 0;     // The caller's, in all tiers.
  std::string fingerprint;       // A snapshot fits only a model with the same fingerprint.
  bool same_bits = false;        // Results do not depend on the server's load.
  bool on_cpu = false;

  // These are set only for a language model.
  int64_t vocabulary_size = 0;
  std::vector<int32_t> stop_token_ids;  // Those that end a text.
  int64_t max_generate_tokens = 0;
  Sampling default_sampling;   // From the checkpoint's generation_config.json.
  bool has_tokenizer = false;  // As stop strings and grammars need.
  bool prefix_cache = false;
  bool speculation = false;

  // These are set only for a model with attention, whose KV cache grows with each token.
  int64_t max_context_tokens = 0;  // 0 if there is no limit.
  int64_t state_bytes_per_token = 0;
  int64_t token_capacity = 0;  // On the device.
};

struct ServerInfo {
  std::vector<ModelInfo> models;
  std::string version;
  std::string device;
  int64_t max_message_bytes = 0;
  int64_t max_appends_per_message = 0;
  std::string identity;  // The caller's, or empty if the server does not authenticate.
  bool durable = false;  // Sessions can be saved, and outlive the server.
};

// An empty name stands for the server's only model.
absl::StatusOr<ModelInfo> FindModel(const ServerInfo& server, std::string_view name);

// The outputs of an append that asks for this readout.
std::span<const TensorInfo> OutputsOf(const ModelInfo& model, Readout readout);

// How many tokens of a long input go in its first message. Resending the remainder after a failure
// splits it at the same boundaries as the first attempt would have.
int64_t FirstMessageTokens(const ModelInfo& model, int64_t tokens);

// How many of a RetryPolicy's timeouts the server may need for these tokens. 0 if they are quick.
double EffortOf(const ModelInfo& model, int64_t tokens);

// Checks names, dtypes, shapes and sizes, and leaves values to the server. No tensors at all mean
// no tokens.
absl::Status CheckInputs(const ModelInfo& model, std::span<const TensorView> inputs);

// Checks that the model is a language model, and that all of the ids are in its vocabulary.
absl::Status CheckTokenIds(const ModelInfo& model, std::span<const int32_t> token_ids);

// Checks that a session of the model can have this many tokens.
absl::Status CheckContext(const ModelInfo& model, int64_t tokens);

}  // namespace rondo::client
