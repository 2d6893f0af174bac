#pragma once

#include <vector>

#include "kernels/cpu/recurrent.h"

namespace rondo::cpu {

// AdvancePart for `rwkv7` and `mamba3`, whose parts are value heads.
void AdvanceLowRankHead(const PartArguments& arguments, std::vector<float>& scratch);

}  // namespace rondo::cpu
