#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "kernels/readout.h"
#include "server/core/generate.h"

namespace rondo {

// The random number behind the token at a position, in [0, 1). Users rely on a seed giving the same
// tokens from one release to the next, so this function must never change.
float UniformAt(uint64_t seed, Position position);

// A generation under way, and the calls that follow it: the original and its retries. The tokens
// themselves are in the session's Generation, which outlasts it.
class Generator {
 public:
  // Has no calls yet. `started` says whether the prompt has already committed.
  Generator(const GenerateCall& call, bool started, absl::Time now);

  // Sends a call the tokens that it lacks. Requires that there are `skip_tokens` of them.
  static void Replay(const Generation& generation, GenerateCall& call);

  void Attach(std::shared_ptr<GenerateCall> call) { calls_.push_back(std::move(call)); }

  // The prompt has committed, and left the session here.
  Generation Start(Epoch epoch, Position position, const AppendTimes& times);

  // Whether any call has room for another token.
  bool Wanted(int64_t max_unsent_tokens) const;
  void OnStepQueued(absl::Time now) { step_since_ = now; }
  Sampling SamplingAt(Position position) const;

  // A step has committed.
  void Add(SampledToken token, Generation& generation, absl::Time now);

  // Why nobody follows it any more, if nobody does.
  std::optional<Refusal> WhyAbandoned(absl::Time now) const;
  // Ends the calls that have gone, each with `where` the session stands, and its own reason.
  void DismissGone(const Answer& where, absl::Time now);
  void End(const Answer& answer, FinishReason finish);

  const std::string& request_id() const { return request_id_; }
  uint64_t request_digest() const { return request_digest_; }
  bool started() const { return started_; }
  size_t calls() const { return calls_.size(); }

 private:
  const std::string request_id_;
  const uint64_t request_digest_;
  const GenerateSettings settings_;
  const absl::Time submitted_;
  bool started_;
  absl::Time step_since_;
  std::vector<std::shared_ptr<GenerateCall>> calls_;
};

}  // namespace rondo
