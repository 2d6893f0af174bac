// From a token's logits to a choice and its probability, as kernels/readout.h defines them.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/readout.h"

namespace rondo::cpu {

// Steps 2 to 6 of Sampling. A logit is finite, or minus infinity if its token is not allowed.
int32_t Sample(std::span<const float> logits, const Sampling& sampling, float uniform);

// The model's own probabilities. The logits must outlive it.
class Softmax {
 public:
  explicit Softmax(std::span<const float> logits);

  bool finite() const { return finite_; }

  // Gives kUnscored for kNoToken, and unless the logits are all finite.
  SampledToken Score(int32_t id) const;
  void FindLikeliest(std::span<SampledToken> top) const;

 private:
  std::span<const float> logits_;
  bool finite_;
  double largest_ = 0;
  double log_sum_ = 0;  // Of exp(logit - largest).
};

}  // namespace rondo::cpu
