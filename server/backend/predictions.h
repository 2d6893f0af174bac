// What a run asks of a language model's head, in terms that every back end shares.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "kernels/penalties.h"
#include "kernels/readout.h"
#include "server/backend/backend.h"

namespace rondo {

// Whether a run only samples from the last hidden state, which its slot keeps. It runs no stage.
inline bool OnlyDraws(const TokenRun& run) { return run.write_slot == kNoSlot; }

// Whether nothing reads a batch's hidden states. It may then stop as soon as its LastStatefulStage
// has stored its tokens, which in most models spares the last layer's attention and MLP.
inline bool OnlyStoresState(std::span<const TokenRun> runs) {
  return std::ranges::all_of(runs, &TokenRun::state_only);
}

// The id of one of a run's tokens. It does not know those that are yet to be guessed or drawn.
inline int32_t IdOf(const TokenRun& run, int token) {
  if (!run.ids.empty()) return run.ids[token];
  int32_t id = 0;
  std::memcpy(&id, run.input + token * sizeof(id), sizeof(id));
  return id;
}

// Whether step 1 of Sampling can change the logits of a draw.
inline bool HasRules(const Draws& draws, int draw) {
  return HasPenalties(draws.sampling) || !draws.biases.empty() || draws.masks != nullptr ||
         (draw < draws.banned_draws && !draws.banned.empty());
}

// One row of logits, and what is to become of it.
struct PredictionRequest {
  PredictionKind kind;
  // How many of the run's tokens it follows. With 0 it is made from the slot's kept output.
  int after;
  std::byte* output;
  int top_tokens = 0;  // Of a ScoredToken.
  int draw = 0;        // For kDraw: which of the run's Draws it is,
  float uniform = 0;   // and its random number.
};

// Calls `visit` with each PredictionRequest of a run.
template <typename Visit>
void ForEachPrediction(const TokenRun& run, Visit visit) {
  using enum PredictionKind;
  if (run.readout == Readout::kLastLogits && run.num_tokens > 0) {
    visit(PredictionRequest{kLogits, run.num_tokens, run.output});
  } else if (run.readout == Readout::kLogProbabilities) {
    for (int token = 0; token < run.num_tokens; ++token) {
      visit(PredictionRequest{kLogProbability, token, run.output + token * sizeof(float)});
    }
  } else if (run.readout == Readout::kScoredTokens) {
    for (int token = 0; token < run.num_tokens; ++token) {
      visit(PredictionRequest{kScore, token, run.output + token * sizeof(ScoredToken),
                              kMaxTopTokens});
    }
  }
  const Draws& draws = run.draws;
  for (int draw = 0; draw < draws.count; ++draw) {
    const int after = run.num_tokens - draws.count + 1 + draw;
    visit(PredictionRequest{kDraw, after, reinterpret_cast<std::byte*>(draws.output + draw),
                            draws.top_tokens, draw, UniformAt(draws.seed, run.position + after)});
  }
}

}  // namespace rondo
