#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kernels/cpu/packed_matrix.h"
#include "kernels/mtp.h"
#include "server/backend/backend.h"
#include "server/backend/cpu/runner.h"

namespace rondo::cpu {

// Runs the MTP head (kernels/mtp.h), to make the `head_guesses` of a batch's runs.
class Guesser {
 public:
  // `runner` runs the head's network on its layer of the model's pages.
  Guesser(const MtpHead& head, const PackedMatrix& embedding, std::unique_ptr<Runner> runner);

  // Writes the runs' guesses, and makes them part of their `ids` until the next call. `kept` gives
  // the output that a run's slot has kept, by the run's index.
  void Guess(std::span<TokenRun> runs, const std::function<std::vector<float>(size_t)>& kept);

 private:
  struct Draft {
    TokenRun* run;
    std::vector<int32_t> ids;
    std::vector<float> hidden;  // The hidden state of the token before the last of `ids`.
    std::vector<std::byte> input;
    std::vector<std::byte> output;
  };

  TokenRun StartGuess(Draft& draft) const;
  void FinishGuess(Draft& draft) const;

  const MtpHead& head_;
  const PackedMatrix& embedding_;
  const std::unique_ptr<Runner> runner_;
  std::vector<Draft> drafts_;
};

}  // namespace rondo::cpu
