#include "kernels/cpu/readout.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/cpu/vectors.h"
#include "kernels/penalties.h"

namespace rondo::cpu {
namespace {

// Orders ids from the likeliest token down, and among equals from the lowest id up.
auto Likelier(std::span<const float> logits) {
  return [logits](int32_t a, int32_t b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
}

}  // namespace

int32_t Sample(std::span<const float> logits, const Sampling& sampling, float uniform) {
  const double largest = FindExtremes(DType::kFp32, std::as_bytes(logits)).highest;
  if (!std::isfinite(largest)) return kNoToken;
  if (sampling.temperature == 0) {
    return static_cast<int32_t>(std::ranges::find(logits, largest) - logits.begin());
  }

  const double least = largest + sampling.temperature * std::log(double{sampling.min_p});
  std::vector<int32_t> kept;
  for (int32_t id = 0; id < std::ssize(logits); ++id) {
    if (std::isfinite(logits[id]) && logits[id] >= least) kept.push_back(id);
  }
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(kept)) {
    std::vector<int32_t> ranked = kept;
    const auto last = ranked.begin() + sampling.top_k - 1;
    std::ranges::nth_element(ranked, last, Likelier(logits));
    std::erase_if(kept, [&](int32_t id) { return logits[id] < logits[*last]; });
  }

  std::vector<double> weights(logits.size());
  for (const int32_t id : kept) {
    weights[id] = std::exp((logits[id] - largest) / sampling.temperature);
  }
  const auto total = [&] { return std::accumulate(weights.begin(), weights.end(), 0.0); };
  if (sampling.top_p < 1) {
    // A heap, since most of the weight is usually in a few tokens.
    const auto less_likely = [&](int32_t a, int32_t b) { return Likelier(logits)(b, a); };
    std::ranges::make_heap(kept, less_likely);
    for (double wanted = sampling.top_p * total(); wanted > 0 && !kept.empty(); kept.pop_back()) {
      wanted -= weights[kept.front()];
      std::ranges::pop_heap(kept, less_likely);
    }
    for (const int32_t dropped : kept) weights[dropped] = 0;
  }

  const double mark = uniform * total();
  double sum = 0;
  const auto chosen =
      std::ranges::find_if(weights, [&](double weight) { return (sum += weight) > mark; });
  return static_cast<int32_t>(chosen - weights.begin());
}

Softmax::Softmax(std::span<const float> logits) : logits_(logits) {
  const auto [lowest, highest] = FindExtremes(DType::kFp32, std::as_bytes(logits));
  finite_ = std::isfinite(lowest) && std::isfinite(highest);
  if (!finite_) return;
  largest_ = highest;
  log_sum_ = std::log(SumOfExponentials(logits, largest_));
}

SampledToken Softmax::Score(int32_t id) const {
  if (!finite_ || id == kNoToken) return kUnscored;
  return {id, Saturated(logits_[id] - largest_ - log_sum_)};
}

void Softmax::FindLikeliest(std::span<SampledToken> top) const {
  std::vector<int32_t> ids(top.size(), kNoToken);
  if (finite_ && !top.empty()) {
    std::vector<int32_t> all(logits_.size());
    std::iota(all.begin(), all.end(), 0);
    std::ranges::partial_sort_copy(all, ids, Likelier(logits_));
  }
  std::ranges::transform(ids, top.begin(), [this](int32_t id) { return Score(id); });
}

}  // namespace rondo::cpu
