// The stages of the blocks that have a recurrence.
#pragma once

#include <string>

#include "server/model/blocks.h"
#include "server/model/stage_builder.h"

namespace rondo {

// From the builder's input to its output. The names of the block's states start with `prefix`.
void AddBlock(StageBuilder& builder, const std::string& prefix, const Mixer& mixer);
void AddBlock(StageBuilder& builder, const std::string& prefix, const TimeMix& block);
void AddBlock(StageBuilder& builder, const std::string& prefix, const DualMemory& block);

}  // namespace rondo
