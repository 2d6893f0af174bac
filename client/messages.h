// The wire's messages about sessions, as plain structs. proto/rondo/v1/rondo.proto has their rules.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/tensor.h"

namespace rondo::client {

struct SessionInfo {
  uint64_t epoch = 0;  // 0 for a session that is not open yet.
  int64_t position = 0;
  int64_t queued_tokens = 0;
  int64_t rewindable_tokens = 0;
};

struct SessionAppend {
  std::string model;
  std::string session;
  bool open = false;
  uint64_t epoch = 0;
  int64_t position = 0;
  std::string request_id;
  std::vector<TensorView> inputs;
  bool draft = false;
  int64_t rewind = 0;
};

struct SessionRewind {
  std::string model;
  std::string session;
  uint64_t epoch = 0;
  int64_t position = 0;
  std::string request_id;
  int64_t tokens = 0;
};

struct AppendResult {
  absl::Status status;  // A call that fails as a whole gives its status to each of its appends.
  uint64_t epoch = 0;
  int64_t position = 0;
  std::vector<Tensor> outputs;
  bool replayed = false;
};

struct Snapshot {
  int64_t position = 0;
  Tensor state;
};

// 96 random bits, as 24 characters.
std::string NewRequestId();

}  // namespace rondo::client
