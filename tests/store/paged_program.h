#pragma once

#include <memory>
#include <vector>

#include "kernels/network.h"
#include "server/backend/program.h"

namespace rondo::test {

// Just enough of a network to have a state: a small window, and pages with these layers.
inline Program PagedProgram(DType dtype, const std::vector<AttentionSpec>& layers) {
  Network network{.dtype = dtype};
  network.stages.emplace_back(Convolve{.name = "conv", .in = {.count = 3}, .taps = 2});
  for (const AttentionSpec& spec : layers) {
    network.stages.emplace_back(Attend{.attention = {.spec = spec}});
  }
  return std::make_shared<const Network>(std::move(network));
}

}  // namespace rondo::test
