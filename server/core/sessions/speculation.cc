#include "server/core/sessions/speculation.h"

#include <algorithm>

#include "kernels/round_up.h"
#include "kernels/segment.h"

namespace rondo {

int Speculation::SpareRows() const {
  return static_cast<int>(RoundUp(next_rows_, kBlockRows) - next_rows_);
}

// Costs are shares of the time that one more step of this generation would take.
int Speculation::WorthGuessing(double accuracy, double cost_of_making, int most) const {
  const auto load = static_cast<double>(load_);
  const double cost_of_checking = load / (load + model_.weight_parity_tokens);
  int guesses = 0;
  for (double chance = accuracy; guesses < most; chance *= accuracy, ++guesses) {
    if (chance <= cost_of_making + cost_of_checking) break;
  }
  return guesses;
}

int Speculation::GuessesByLookup(double accuracy) const {
  constexpr double kCostOfADraft = 0.05;  // Each guess runs its own recurrence and attention.
  return WorthGuessing(accuracy, kCostOfADraft, std::min(kMaxDecodeTokens - 1, SpareRows()));
}

int Speculation::WorthGuessingByHead() const {
  constexpr double kCostOfTheHead = 0.1;
  return WorthGuessing(head_accuracy_, kCostOfTheHead, model_.head_guesses);
}

bool Speculation::HeadWouldGuess() const {
  constexpr int64_t kBatchesBetweenTrials = 16;
  return WorthGuessingByHead() > 0 ||
         (batches_since_head_ >= kBatchesBetweenTrials && SpareRows() > 0);
}

int Speculation::GuessesByHead() {
  if (!HeadWouldGuess()) return 0;
  batches_since_head_ = 0;
  return std::max(WorthGuessingByHead(), 1);
}

void Speculation::NoteBatch(int64_t steps) {
  load_ = steps;
  next_rows_ = std::max<int64_t>(steps, 1);
  ++batches_since_head_;
}

void Speculation::NoteStep(int guessed, int right, bool by_head) {
  guessed_ += guessed;
  guessed_right_ += right;
  if (!by_head) return;
  // Guesses after the first wrong one tell nothing of the head.
  constexpr double kWeightOfLatest = 0.1;
  for (int index = 0; index < std::min(right + 1, guessed); ++index) {
    head_accuracy_ += kWeightOfLatest * ((index < right ? 1 : 0) - head_accuracy_);
  }
}

}  // namespace rondo
