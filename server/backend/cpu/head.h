#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "server/backend/backend.h"
#include "server/backend/cpu/workers.h"
#include "server/backend/predictions.h"

namespace rondo::cpu {

// The LM head: turns hidden states into a batch's readouts and sampled tokens. It takes up to
// kAtOnce rows at a time, so that they share one read of the weights and their logits take bounded
// memory.
class Head {
 public:
  // Gives a row of logits for each row of hidden states.
  using Logits = std::function<std::vector<float>(std::span<const float> hidden)>;

  Head(int hidden_size, Logits logits, Workers& workers)
      : hidden_size_(hidden_size), logits_(std::move(logits)), workers_(workers) {}

  // `hidden` has the output that the run's slot kept, followed by that of each of its tokens. The
  // run must stay valid until Flush, by when its outputs have been written.
  void Add(const TokenRun& run, std::span<const float> hidden);
  void Flush();

 private:
  static constexpr int kAtOnce = 64;

  struct Pending {
    const TokenRun* run;
    PredictionRequest request;
  };

  const int64_t hidden_size_;
  const Logits logits_;
  Workers& workers_;
  std::vector<Pending> pending_;
  std::vector<float> hidden_;  // A row for each of those.
};

}  // namespace rondo::cpu
