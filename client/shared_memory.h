// Tensors that stay off the wire, in memory that the caller shares with a server on the same host.
// The caller makes and frees the memory, so the library needs no CUDA.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/model.h"

namespace rondo::client {

struct Region {
  std::string name;  // Registering a name again replaces its region.
  // One of these two is set.
  std::string system_key;   // A POSIX shared memory object, as shm_open names it.
  std::string cuda_handle;  // The 64 bytes of cudaIpcGetMemHandle.
  // The region's place within that memory.
  int64_t offset = 0;
  int64_t bytes = 0;
};

// Dense and row-major, with one row for each token.
struct SharedTensor {
  std::string name;
  int64_t offset = 0;  // From the region's start.
  int64_t row_bytes = 0;
};

// Where the inputs and the output of one message are. Its steps have their rows in order, from row
// 0. Each message in flight needs a batch of its own.
struct SharedBatch {
  std::string region;
  int64_t max_tokens = 0;
  std::vector<SharedTensor> inputs;  // In the model's order.
  SharedTensor output;
  int64_t bytes = 0;  // The least size of the region.
};

// Packs the tensors of an operator or a layer, each aligned as cudaMalloc would align it.
absl::StatusOr<SharedBatch> LayOut(const ModelInfo& model, std::string region, int64_t max_tokens);

}  // namespace rondo::client
