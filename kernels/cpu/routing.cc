#include "kernels/cpu/routing.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/gates.h"

namespace rondo::cpu {
namespace {

constexpr float kExcluded = -std::numeric_limits<float>::infinity();

// Maps NaN, which cannot be sorted, and minus infinity, which marks an excluded expert, to a
// finite key.
float Sortable(float key) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  return key > kLowest ? key : kLowest;
}

// All indices, of which the first `count` are those of the largest keys, in order.
std::vector<int> LargestFirst(std::span<const float> keys, int count) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort(order, order.begin() + count, {},
                            [&](int i) { return std::pair(-keys[i], i); });
  return order;
}

void ExcludeWeakGroups(const Routing& routing, std::span<float> keys) {
  const size_t size = routing.experts / routing.groups;
  std::vector<float> sums(routing.groups);
  for (size_t group = 0; group < sums.size(); ++group) {
    float best[2] = {};
    std::ranges::partial_sort_copy(keys.subspan(group * size, size), best, std::greater());
    sums[group] = Sortable(best[0] + best[1]);
  }
  const std::vector<int> order = LargestFirst(sums, routing.chosen_groups);
  for (const int group : std::span(order).subspan(routing.chosen_groups)) {
    std::ranges::fill(keys.subspan(group * size, size), kExcluded);
  }
}

}  // namespace

void Route(const Routing& routing, std::span<const float> logits, std::span<const float> bias,
           std::span<ExpertChoice> choices) {
  const bool softmax = routing.scoring == Scoring::kSoftmax;
  const std::span routed = logits.first(routing.experts);
  const float largest = std::ranges::max(routed);
  std::vector<float> scores(routed.size());
  std::vector<float> keys(routed.size());
  for (size_t i = 0; i < routed.size(); ++i) {
    scores[i] = softmax ? std::exp(routed[i] - largest) : Sigmoid(routed[i]);
    keys[i] = Sortable(softmax ? routed[i] : scores[i] + (bias.empty() ? 0 : bias[i]));
  }
  if (routing.groups > 1) ExcludeWeakGroups(routing, keys);
  const std::vector<int> order = LargestFirst(keys, routing.chosen);

  float divisor = 1;
  if (routing.normalizes) {
    divisor = routing.epsilon;
    for (int i = 0; i < routing.chosen; ++i) divisor += scores[order[i]];
  } else if (softmax) {
    divisor = std::reduce(scores.begin(), scores.end());
  }
  for (int i = 0; i < routing.chosen; ++i) {
    choices[i] = {order[i], scores[order[i]] / divisor * routing.scale};
  }
  if (routing.shared != SharedExpert::kNone) {
    const bool gated = routing.shared == SharedExpert::kGated;
    choices[routing.chosen] = {routing.experts, gated ? Sigmoid(logits[routing.experts]) : 1};
  }
}

}  // namespace rondo::cpu
