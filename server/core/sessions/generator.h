#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "kernels/readout.h"
#include "server/backend/draws.h"
#include "server/core/generate.h"
#include "server/core/sessions/draw_rules.h"
#include "server/core/sessions/prompt_lookup.h"
#include "server/core/sessions/speculation.h"
#include "server/core/sessions/work.h"

namespace rondo {

// A generation under way, and the calls that follow it: the original and its retries.
//
// Each job ends by drawing a token, and the next step consumes it. A session's token is reported,
// and added to its Generation, only once a step has consumed it, so the client's tokens always
// match the state. Without a session a token is reported as soon as it is drawn.
class Generator {
 public:
  // Has no calls yet.
  Generator(const Append& prompt, GenerateSettings settings, absl::Time now);

  // Sends a call the tokens that it lacks. Requires that there are `skip_tokens` of them.
  static void Replay(const Generation& generation, GenerateCall& call);

  // Ends a call that has had all the tokens of a generation that has finished.
  static void Finish(const Generation& generation, int64_t cached_tokens, GenerateCall& call);

  void Attach(std::shared_ptr<GenerateCall> call, Session& session);

  // Call Start when the prompt has committed and left the session at `where`, or Resume if it
  // committed under an earlier Generator.
  Generation Start(const Answer& where, const AppendTimes& times);
  void Resume(const Generation& generation);
  // Turns on prompt lookup. `context` has the latest tokens that the session has consumed.
  void LookUpIn(std::span<const int32_t> context);

  // Whether any call has room for another token.
  bool HasReader(int64_t max_unsent_tokens, absl::Time now);
  // `speculation` is null if it may not guess. `room` is how many more tokens the context can take.
  Step NextStep(Speculation* speculation, int64_t room);

  // For a step of one token that is running: whether it is sure to be the last, and if not, whether
  // the next may start before this one's draw is known. That step cannot guess.
  bool IsAtLastStep() const;
  bool MayRunAhead(const Speculation* speculation, int64_t max_unsent_tokens) const;

  // The draws to make after the prompt's last slice, after a step that runs ahead, and after any
  // other step.
  Draws FirstDraw() { return rules_.Next({}); }
  Draws DrawAhead() { return rules_.AfterNext(); }
  Draws DrawsOf(const Step& step);

  // Takes the results of those draws. `ran` has the tokens that a step ran, and is empty for the
  // prompt. Returns how many of them the session keeps, which is one more than the guesses that
  // were right.
  int64_t Take(std::span<const int32_t> ran, const ScoredToken* draws, Generation& generation,
               absl::Time now);

  // Why the generation must stop: a draw has failed, or every call is cancelled or past its
  // deadline.
  std::optional<Refusal> WhyAbandoned(absl::Time now) const;
  // Ends the calls that have been cancelled or have timed out. `where` gives the session's
  // position.
  void EndAbandonedCalls(const Answer& where, absl::Time now);
  void End(const Answer& answer);
  void Finish(const Generation& generation);

  const std::string& request_id() const { return request_id_; }
  uint64_t request_digest() const { return request_digest_; }
  bool started() const { return started_; }
  int64_t tokens_left() const { return rules_.tokens_left(); }
  size_t calls() const { return calls_.size(); }

 private:
  struct Drawn {
    ScoredToken scored;
    FinishReason finish;
  };

  void Report(Generation& generation, absl::Time now);

  const std::string request_id_;
  const uint64_t request_digest_;
  const bool has_session_;
  const int32_t top_tokens_;
  const uint64_t seed_;
  const bool has_grammar_;
  DrawRules rules_;
  std::optional<PromptLookup> lookup_;

  bool started_ = false;
  int64_t cached_tokens_ = 0;
  std::optional<Drawn> unconsumed_;
  bool draw_failed_ = false;
  bool paused_ = false;
  absl::Time waiting_since_;  // For the next token to report.
  std::vector<std::shared_ptr<GenerateCall>> calls_;
};

}  // namespace rondo
