#include "tests/backend/draws_reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

namespace rondo::test {
namespace {

constexpr double kForbidden = -std::numeric_limits<double>::infinity();

std::vector<double> AfterRules(std::span<const float> raw, const Draws& draws,
                               std::span<const int32_t> drawn_since) {
  std::vector<double> logits(raw.begin(), raw.end());
  for (const auto& [id, bias] : draws.biases) logits[id] += bias;
  std::map<int32_t, int> times;
  for (const auto& [id, times_drawn] : draws.seen) times[id] = times_drawn;
  for (const int32_t id : drawn_since) ++times[id];
  const Sampling& sampling = draws.sampling;
  for (const auto& [id, count] : times) {
    logits[id] *= logits[id] > 0 ? 1.0 / sampling.repetition_penalty : sampling.repetition_penalty;
    logits[id] -= count * double{sampling.frequency_penalty};
    if (count > 0) logits[id] -= sampling.presence_penalty;
  }
  const int draw = static_cast<int>(drawn_since.size());
  if (draw < draws.banned_draws) {
    for (const int32_t id : draws.banned) logits[id] = kForbidden;
  }
  for (size_t id = 0; draws.masks != nullptr && id < logits.size(); ++id) {
    if ((draws.masks->Wait(draw)[id / 32] & 1U << id % 32) == 0) logits[id] = kForbidden;
  }
  return logits;
}

void ScaleToOne(std::vector<double>& chances) {
  const double total = std::accumulate(chances.begin(), chances.end(), 0.0);
  for (double& chance : chances) chance /= total;
}

}  // namespace

std::vector<double> ChancesOf(std::span<const float> raw, const Draws& draws,
                              std::span<const int32_t> drawn_since) {
  const Sampling& sampling = draws.sampling;
  const std::vector<double> logits = AfterRules(raw, draws, drawn_since);
  const std::vector<int32_t> ranked = Ranked(logits);
  std::vector<double> chances(logits.size());
  if (logits[ranked[0]] == kForbidden) return chances;
  if (sampling.temperature == 0) {
    chances[ranked[0]] = 1;
    return chances;
  }
  const size_t k = sampling.top_k == 0 ? raw.size() : std::min<size_t>(sampling.top_k, raw.size());
  for (const int32_t id : ranked) {
    const double weight = std::exp((logits[id] - logits[ranked[0]]) / sampling.temperature);
    if (weight >= sampling.min_p && logits[id] >= logits[ranked[k - 1]]) chances[id] = weight;
  }
  ScaleToOne(chances);
  double likelier = 0;
  for (const int32_t id : ranked) {
    if (sampling.top_p < 1 && likelier >= sampling.top_p) chances[id] = 0;
    likelier += chances[id];
  }
  ScaleToOne(chances);
  return chances;
}

std::vector<double> LogProbabilitiesOf(std::span<const float> logits) {
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  std::vector<double> values(logits.begin(), logits.end());
  for (double& value : values) value -= largest + std::log(sum);
  return values;
}

std::vector<int32_t> Ranked(std::span<const double> values) {
  std::vector<int32_t> ids(values.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, [&](int32_t a, int32_t b) { return values[a] > values[b]; });
  return ids;
}

}  // namespace rondo::test
