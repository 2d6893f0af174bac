// Feeds the tokens that one batch has drawn to the next, which the host has planned without them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/readout.h"
#include "kernels/segment.h"

namespace rondo::cuda {

struct FedToken {
  const ScoredToken* drawn;  // May be pinned host memory.
};

// Pointers are the device's. Each of the batch's first `count` segments has one token.
struct FeedArguments {
  const FedToken* tokens;
  int count;
  int32_t* ids;
  Segment* segments;
};

// Sets each token's id. If the draw gave kNoToken, it turns the segment into padding instead.
cudaError_t LaunchFeed(const FeedArguments& arguments, cudaStream_t stream);

}  // namespace rondo::cuda
