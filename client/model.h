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
  std::string name;
  std::string kind;
  std::string family;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  TensorInfo state;
  int64_t max_append_tokens = 0;
  int64_t max_draft_tokens = 0;  // 0 if drafts are off.
  int64_t session_capacity = 0;
  int64_t live_sessions = 0;
};

struct ServerInfo {
  std::vector<ModelInfo> models;
  std::string version;
  std::string device;
  int64_t max_message_bytes = 0;
  int64_t max_appends_per_message = 0;
};

// An empty name stands for the server's only model.
absl::StatusOr<ModelInfo> FindModel(const ServerInfo& server, std::string_view name);

// Checks names, dtypes, shapes and sizes, and leaves values to the server. No tensors at all mean
// no tokens.
absl::Status CheckInputs(const ModelInfo& model, std::span<const TensorView> inputs);

}  // namespace rondo::client
