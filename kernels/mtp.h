// A head for multi-token prediction (MTP), which guesses a language model's next tokens.
//
// It is one more attention layer. Its input at position p is the embedding of token p, and the
// model's output for token p - 1. From those it scores the candidates for token p + 1. To guess
// further, its own hidden state stands in for the model's output.
//
// Its keys and values are the last layer of the model's pages. The model's own stages write them
// for every token, whether or not anything is guessed, so a state never depends on speculation.
// What a guess writes there is overwritten by the draft that verifies it. The model's Attend stage
// for that layer has no query heads.
#pragma once

#include "kernels/network.h"

namespace rondo {

struct MtpHead {
  // How many tokens a step may guess. Each is less likely to be right than the one before.
  static constexpr int kGuesses = 3;
  // Only the lowest ids are scored, since the whole vocabulary would cost more than the layer. A
  // tokenizer gives those to its commonest tokens.
  static constexpr int kMaxCandidates = 1 << 16;

  int hidden_size() const { return network.input.count / 2; }

  // It has no vocabulary and nothing in a slot, and its residual starts at zero. Its input is an
  // embedding and a hidden state, and its output is a hidden state and the candidates' scores.
  Network network;
  int candidates = 0;
};

}  // namespace rondo
