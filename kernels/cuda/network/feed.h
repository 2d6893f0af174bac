// Feeds the tokens that one batch has drawn to the next, which the host has planned without them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/readout.h"
#include "kernels/segment.h"

namespace rondo::cuda {

// Pointers are the device's. Each of the batch's first `count` segments has one token.
struct FeedArguments {
  const ScoredToken* const* drawn;  // For each of them. They may point to pinned host memory.
  int count;
  int32_t* ids;
  Segment* segments;
};

// Sets each token's id. If the draw gave kNoToken, it turns the segment into padding instead.
cudaError_t LaunchFeed(const FeedArguments& arguments, cudaStream_t stream);

}  // namespace rondo::cuda
