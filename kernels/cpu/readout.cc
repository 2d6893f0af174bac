#include "kernels/cpu/readout.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

namespace rondo::cpu {
namespace {

constexpr float kLeast = -std::numeric_limits<float>::infinity();

std::vector<float> WithoutNan(std::span<const float> logits) {
  std::vector<float> clean(logits.begin(), logits.end());
  std::ranges::replace_if(clean, [](float logit) { return std::isnan(logit); }, kLeast);
  return clean;
}

// Is 0 for the largest even if that is infinite.
double Gap(double logit, double largest) { return logit == largest ? 0 : logit - largest; }

}  // namespace

int32_t Sample(std::span<const float> logits, const Sampling& sampling) {
  const std::vector<float> clean = WithoutNan(logits);
  const auto best = std::ranges::max_element(clean);
  const auto best_id = static_cast<int32_t>(best - clean.begin());
  if (sampling.temperature == 0) return best_id;

  float threshold = kLeast;
  const auto weight = [&](float logit) {
    return logit < threshold ? 0 : std::exp(Gap(logit, *best) / sampling.temperature);
  };
  const auto total = [&] {
    double sum = 0;
    for (const float logit : clean) sum += weight(logit);
    return sum;
  };
  // The first of `order` at which the running sum of the weights satisfies `is_enough`.
  const auto accumulate = [&](const std::vector<float>& order, auto is_enough) {
    double sum = 0;
    return std::ranges::find_if(order,
                                [&](float logit) { return is_enough(sum += weight(logit)); });
  };

  if (sampling.top_k > 0 || sampling.top_p < 1) {
    std::vector<float> sorted = clean;
    std::ranges::sort(sorted, std::greater());
    if (sampling.top_k > 0) threshold = sorted[std::min<size_t>(sampling.top_k, sorted.size()) - 1];
    if (sampling.top_p < 1) {
      const double share = sampling.top_p * total();
      const auto last = accumulate(sorted, [&](double sum) { return sum >= share; });
      if (last != sorted.end()) threshold = *last;
    }
  }

  const double target = sampling.uniform * total();
  const auto chosen = accumulate(clean, [&](double sum) { return sum > target; });
  return chosen == clean.end() ? best_id : static_cast<int32_t>(chosen - clean.begin());
}

float LogProbability(std::span<const float> logits, int32_t id) {
  const std::vector<float> clean = WithoutNan(logits);
  const float largest = std::ranges::max(clean);
  double sum = 0;
  for (const float logit : clean) sum += std::exp(Gap(logit, largest));
  return static_cast<float>(Gap(clean[id], largest) - std::log(sum));
}

}  // namespace rondo::cpu
