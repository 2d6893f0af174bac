// Turns blocks into as few stages as it can, since each is a launch on a GPU.
#pragma once

#include "kernels/network.h"
#include "server/model/blocks.h"

namespace rondo {

// Both add to `network`, which has its dtype and its options but no stages yet.
void BuildLayer(const Mixer& mixer, Network& network);
void BuildLanguageModel(const ResidualStack& stack, Network& network);

}  // namespace rondo
