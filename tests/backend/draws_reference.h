// A plain float64 reference for sampling and log-probabilities.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/backend/draws.h"

namespace rondo::test {

// Each token's chance of being drawn, all 0 if none is allowed. `drawn_since` are the tokens
// between the first draw and this one.
std::vector<double> ChancesOf(std::span<const float> raw, const Draws& draws,
                              std::span<const int32_t> drawn_since);

std::vector<double> LogProbabilitiesOf(std::span<const float> logits);

// From the largest value down, and among equals from the lowest id up.
std::vector<int32_t> Ranked(std::span<const double> values);

}  // namespace rondo::test
