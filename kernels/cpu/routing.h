#pragma once

#include <span>

#include "kernels/routing.h"

namespace rondo::cpu {

// Writes a token's routing.all_chosen() choices: the best first, and a shared expert last. They are
// distinct experts even if the logits are not finite. `bias` may be empty.
void Route(const Routing& routing, std::span<const float> logits, std::span<const float> bias,
           std::span<ExpertChoice> choices);

}  // namespace rondo::cpu
