// The definition of every operator: float64, one token at a time.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/operator.h"

namespace rondo::reference {

// Advances `state` (canonical layout, with any carry) over input records, and returns their
// outputs, unrounded.
std::vector<double> Advance(const Operator& op, std::span<const std::byte> records,
                            std::span<double> state);

}  // namespace rondo::reference
