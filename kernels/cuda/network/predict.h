// From a language model's hidden states to its readouts and draws. Pointers are the device's, and a
// launcher only enqueues work.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cuda/network/launch.h"
#include "kernels/readout.h"
#include "kernels/round_up.h"

namespace rondo::cuda {

// Where a hidden state is: in a row of the batch, or else `kept` in the session's slot from an
// earlier batch. With neither, it is zeros.
struct HiddenSource {
  static constexpr int kNoRow = -1;

  const float* kept = nullptr;
  int32_t row = kNoRow;
};

// One use of a language model's head.
struct alignas(16) Prediction {
  HiddenSource source;
  PredictionKind kind;
  int32_t top_tokens;
  // The run's token at the predicted place. The tokens before it precede it in memory.
  const int32_t* id;
  Sampling sampling;
  float uniform;
  // An argmax with no rules and no top tokens, which needs only the LogitSummary values.
  bool greedy;
  std::byte* output;  // May be pinned host memory.
};

// The penalties, biases, bans and grammar mask that change a draw's logits: see Draws in
// server/backend/draws.h.
struct LogitRules {
  bool any = false;
  int32_t drawn_since = 0;  // So many tokens before Prediction::id are missing from `seen`.
  std::span<const SeenToken> seen;
  std::span<const LogitBias> biases;
  std::span<const int32_t> banned;
  const uint32_t* mask = nullptr;
};

// Collects the predictions' hidden states into the first columns of `hidden`, a row for each.
cudaError_t LaunchGather(const Prediction* predictions, const Rows& from, Columns columns,
                         const Rows& hidden, Queue queue);

// All that a greedy choice and a log-probability need to know of a few neighbouring logits.
struct alignas(16) LogitSummary {
  static constexpr int kLogits = 64;
  static constexpr int CountFor(int logits) { return CeilDiv(logits, kLogits); }

  uint64_t best;  // The key of its likeliest token: see logit_summary.cuh.
  float mass;     // The sum of exp(logit - the largest), or NaN unless they are all finite.
};

// Some rows of logits, and their summaries. A greedy prediction's logits may never be written.
struct Logits {
  constexpr Logits Subspan(int first, int rows) const {
    return {data + first * stride, stride, vocabulary, rows, SummariesOf(first)};
  }
  constexpr LogitSummary* SummariesOf(int row) const {
    return summaries + int64_t{row} * LogitSummary::CountFor(vocabulary);
  }

  float* data;
  int64_t stride;  // A multiple of 4.
  int vocabulary;
  int count;
  LogitSummary* summaries;
};

// Writes the summaries, where the GEMM has no Epilogue::kSummarize.
cudaError_t LaunchSummarize(const Logits& logits, Queue queue);

// Turns each summarised row into the output of its prediction.
struct PredictArguments {
  Logits logits;
  const Prediction* predictions;
  const LogitRules* rules = nullptr;  // Null, or one for each prediction.
  float* scratch = nullptr;           // For rules to work in. As large as the logits.
};
cudaError_t LaunchPredict(const PredictArguments& arguments, Queue queue);

}  // namespace rondo::cuda
