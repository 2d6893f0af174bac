#pragma once

#include <cstdint>

#include "server/backend/model_plan.h"
#include "server/base/limits.h"

namespace rondo {

// Decides how many tokens a model's steps should guess ahead. A guess saves a whole step if it and
// those before it are right, and otherwise only adds to the batch. So guesses get fewer as the load
// rises or their accuracy falls. No choice here can change a token.
class Speculation {
 public:
  explicit Speculation(const ModelPlan& model) : model_(model) {}

  bool has_head() const { return model_.head_guesses > 0; }

  // How many tokens to guess by prompt lookup, if each is right with this probability.
  int GuessesByLookup(double accuracy) const;
  // Even a head that guesses badly is given a trial now and then, in case the text has changed.
  int GuessesByHead();
  // Whether it would now return any.
  bool HeadWouldGuess() const;

  // Call it for each step that is queued, with how many guesses it has.
  void NoteGuesses(int64_t guesses) { next_rows_ += guesses; }
  void NoteBatch(int64_t steps);
  void NoteStep(int guessed, int right, bool by_head);

  int64_t guessed() const { return guessed_; }
  int64_t guessed_right() const { return guessed_right_; }

 private:
  // A GPU multiplies a decode's rows in blocks of this many, and one row past a block costs the
  // whole batch as much as a full block. A trial of the head is one session's, and few sessions
  // may have something to look up at any one time. So those guesses take only spare rows: the ones
  // that the next batch's last block has left.
  static constexpr int64_t kBlockRows = 128;

  int SpareRows() const;
  int WorthGuessingByHead() const;
  int WorthGuessing(double accuracy, double cost_of_making, int most) const;

  const ModelPlan& model_;
  int64_t load_ = 1;       // Steps in the latest batch.
  int64_t next_rows_ = 1;  // Estimated rows of the next batch: `load_` plus queued guesses.
  double head_accuracy_ = 0.7;
  int64_t batches_since_head_ = 0;
  int64_t guessed_ = 0;
  int64_t guessed_right_ = 0;
};

}  // namespace rondo
