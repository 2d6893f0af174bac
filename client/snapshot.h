// A session's state as the bytes of a safetensors file, which docs/formats.md describes. The server
// makes and checks snapshots; a client only moves them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/tensor.h"

namespace rondo::client {

struct Snapshot {
  int64_t position = 0;
  std::string bytes;
};

// The state's tensors, in order of name. They point into the snapshot.
absl::StatusOr<std::vector<TensorView>> StateOf(const Snapshot& snapshot);
void StateOf(Snapshot&&) = delete;

// Packs a state that was computed elsewhere. A session that imports it starts at position 0.
absl::StatusOr<Snapshot> PackState(std::span<const TensorView> state);

}  // namespace rondo::client
