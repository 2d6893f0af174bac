#include "server/backend/cpu/head.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "kernels/cpu/readout.h"
#include "kernels/penalties.h"

namespace rondo::cpu {
namespace {

// Draws::seen, with the run's tokens that lie between its first draw and this one.
std::vector<SeenToken> SeenAt(const TokenRun& run, const PredictionRequest& request) {
  std::vector seen(run.draws.seen.begin(), run.draws.seen.end());
  for (int token = request.after - request.draw; token < request.after; ++token) {
    const int32_t id = IdOf(run, token);
    const auto found = std::ranges::find(seen, id, &SeenToken::id);
    ++(found == seen.end() ? seen.emplace_back(id, 0) : *found).times_drawn;
  }
  return seen;
}

// Step 1 of Sampling.
void ApplyRules(const TokenRun& run, const PredictionRequest& request, std::span<float> logits) {
  constexpr float kDropped = -std::numeric_limits<float>::infinity();
  const Draws& draws = run.draws;
  for (const auto& [id, bias] : draws.biases) logits[id] = Biased(logits[id], bias);
  for (const auto& [id, times_drawn] : SeenAt(run, request)) {
    logits[id] = Penalized(logits[id], times_drawn, draws.sampling);
  }
  if (request.draw < draws.banned_draws) {
    for (const int32_t id : draws.banned) logits[id] = kDropped;
  }
  if (draws.masks == nullptr) return;
  const std::span<const uint32_t> mask = draws.masks->Wait(request.draw);
  for (size_t id = 0; id < logits.size(); ++id) {
    if ((mask[id / 32] >> id % 32 & 1) == 0) logits[id] = kDropped;
  }
}

void Predict(const TokenRun& run, const PredictionRequest& request, std::span<const float> logits,
             std::vector<float>& scratch) {
  if (request.kind == PredictionKind::kLogits) {
    std::memcpy(request.output, logits.data(), logits.size_bytes());
    return;
  }
  const Softmax softmax(logits);
  int32_t id = kNoToken;
  if (request.kind != PredictionKind::kDraw) {
    id = IdOf(run, request.after);
  } else if (softmax.finite()) {
    scratch.assign(logits.begin(), logits.end());
    ApplyRules(run, request, scratch);
    id = Sample(scratch, run.draws.sampling, request.uniform);
  }
  ScoredToken scored = {.token = softmax.Score(id)};
  if (request.kind == PredictionKind::kLogProbability) {
    std::memcpy(request.output, &scored.token.log_probability, sizeof(float));
    return;
  }
  softmax.FindLikeliest(std::span(scored.top).first(request.top_tokens));
  std::memcpy(request.output, &scored, (1 + request.top_tokens) * sizeof(SampledToken));
}

}  // namespace

void Head::Add(const TokenRun& run, std::span<const float> hidden) {
  ForEachPrediction(run, [&](const PredictionRequest& request) {
    const std::span row = hidden.subspan(request.after * hidden_size_, hidden_size_);
    hidden_.insert(hidden_.end(), row.begin(), row.end());
    pending_.push_back({&run, request});
    if (pending_.size() == kAtOnce) Flush();
  });
}

void Head::Flush() {
  if (pending_.empty()) return;
  const std::vector<float> logits = logits_(hidden_);
  const size_t size = logits.size() / pending_.size();
  workers_.ForEach(std::ssize(pending_), [&](int64_t i, std::vector<float>& scratch) {
    Predict(*pending_[i].run, pending_[i].request, std::span(logits).subspan(i * size, size),
            scratch);
  });
  pending_.clear();
  hidden_.clear();
}

}  // namespace rondo::cpu
