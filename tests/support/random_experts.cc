#include "tests/support/random_experts.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/cpu/routing.h"
#include "kernels/round_up.h"

namespace rondo::test {

RandomExperts::RandomExperts(const ExpertsSpec& spec) : router_(spec.columns, 1) {
  const Routing& routing = spec.routing;
  router_.Add(kBf16Weights, routing.logits());
  stage_ = {.router_in = {0, spec.columns},
            .in = {0, spec.columns},
            .out = {RoundUp(spec.columns, kColumnAlignment), spec.columns},
            .routing = routing,
            .router = router_.matrix()};
  for (int e = 0; e < routing.all_experts(); ++e) {
    if (e < spec.distinct) {
      RandomMatrix& up = ups_.emplace_back(spec.columns, 2 * e + 2);
      for (int part = 0; part < (spec.gated ? 2 : 1); ++part) up.Add(spec.format, spec.width);
      downs_.emplace_back(spec.width, 2 * e + 3).Add(spec.format, spec.columns);
    }
    stage_.experts.push_back({ups_[e % ups_.size()].matrix(), downs_[e % ups_.size()].matrix()});
    if (routing.scoring == Scoring::kSigmoid && e < routing.experts) {
      stage_.bias.push_back(0.02F * std::sin(static_cast<float>(e)));
    }
  }
}

std::vector<float> RandomExperts::Logits(std::span<const float> in) const {
  const std::vector<double> logits = router_.Multiply(in);
  return {logits.begin(), logits.end()};
}

std::vector<double> RandomExperts::Apply(std::span<const float> in) const {
  const size_t columns = stage_.in.count;
  const size_t width = stage_.experts.front().down.columns;
  std::vector<double> out(in.size());
  std::vector<ExpertChoice> choices(stage_.routing.all_chosen());
  for (size_t first = 0; first < in.size(); first += columns) {
    const std::span token = in.subspan(first, columns);
    cpu::Route(stage_.routing, Logits(token), stage_.bias, choices);
    for (const auto [expert, weight] : choices) {
      const std::vector<double> up = ups_[expert % ups_.size()].Multiply(token);
      std::vector<float> hidden(width);
      for (size_t i = 0; i < width; ++i) {
        hidden[i] = up.size() > width ? up[i] / (1 + std::exp(-up[i])) * up[width + i]
                                      : std::pow(std::max(up[i], 0.0), 2);
      }
      const std::vector<double> down = downs_[expert % ups_.size()].Multiply(hidden);
      for (size_t i = 0; i < columns; ++i) out[first + i] += weight * down[i];
    }
  }
  return out;
}

std::vector<std::byte> RandomElements(DType dtype, int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<std::byte> elements(count * SizeOf(dtype));
  for (int64_t i = 0; i < count; ++i) StoreElement(dtype, normal(random), elements.data(), i);
  return elements;
}

}  // namespace rondo::test
