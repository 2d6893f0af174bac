// From a token's logits to a choice and its probability, as kernels/readout.h defines them.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/readout.h"

namespace rondo::cpu {

int32_t Sample(std::span<const float> logits, const Sampling& sampling);

float LogProbability(std::span<const float> logits, int32_t id);

}  // namespace rondo::cpu
