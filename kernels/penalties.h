// The arithmetic of biases and penalties, step 1 of Sampling in readout.h. Both back ends share it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/readout.h"

namespace rondo {

constexpr bool HasPenalties(const Sampling& sampling) {
  return sampling.presence_penalty != 0 || sampling.frequency_penalty != 0 ||
         sampling.repetition_penalty != 1;
}

// Minus infinity marks the tokens that are not allowed, so no other logit may overflow.
constexpr float Saturated(double logit) {
  constexpr double kMost = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(logit, -kMost, +kMost));
}

constexpr float Biased(double logit, float bias) { return Saturated(logit + bias); }

// For a token that is in the prompt, or has been drawn. The one product that is added to anything
// is exact in fp64, so it makes no difference whether a compiler fuses the two.
constexpr float Penalized(float logit, int32_t times_drawn, const Sampling& sampling) {
  const double repeated = Saturated(logit > 0 ? logit / sampling.repetition_penalty
                                              : logit * sampling.repetition_penalty);
  if (times_drawn == 0) return static_cast<float>(repeated);
  return Saturated(repeated - double{sampling.frequency_penalty} * times_drawn -
                   sampling.presence_penalty);
}

}  // namespace rondo
