// A generation as its caller sees it. GenerateRequest in proto/rondo/v1/rondo.proto has the rules.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "kernels/readout.h"
#include "server/core/request.h"

namespace rondo {

struct GenerateSettings {
  int64_t max_tokens = 0;  // From 1 to max_generate_tokens.
  Sampling sampling;       // Its `uniform` is ignored.
  uint64_t seed = 0;
  std::vector<int32_t> stop_ids;
};

enum class FinishReason { kUnfinished, kStop, kLength, kContextFull };

// What a session remembers of its latest generation.
struct Generation {
  Position end() const { return start + std::ssize(tokens); }

  std::string request_id;
  uint64_t request_digest = 0;  // Of what a retry may not change.
  Epoch epoch{};
  Position start{};  // Just past the prompt.
  std::vector<SampledToken> tokens;
  FinishReason finish = FinishReason::kUnfinished;
};

// Tokens that have committed.
struct GeneratedTokens {
  std::span<const SampledToken> tokens;  // Not empty, and valid only during the call.
  Epoch epoch{};
  Position position{};  // Just past them.

  // Set in exactly one report of each token, as it commits: how long it took since its step was
  // queued, or for a generation's first, since the request was submitted.
  std::optional<absl::Duration> latency;
  bool first = false;
};

// The scheduler holds a call, and owns its members, from Scheduler::Submit until OnEnded. The
// virtual functions follow the rules of OnAnswer.
class GenerateCall {
 public:
  virtual ~GenerateCall() = default;

  // For metrics: of all the calls that wait for a prompt, one is told of its commit.
  virtual void OnPromptCommitted(const AppendTimes& times) = 0;

  // The next tokens in order, from `skip_tokens` on. Report their progress towards the client with
  // Scheduler::Acknowledge: a generation pauses once every call has max_unsent_tokens outstanding.
  virtual void OnTokens(const GeneratedTokens& tokens) = 0;

  // Called once, last. Without a refusal, the answer's position is just past the last token.
  virtual void OnEnded(Answer answer, FinishReason finish) = 0;

  // To a language model, with the readout kNone and no draft or rewind. Even with no tokens it has
  // a payload or a refusal.
  Append prompt;
  GenerateSettings settings;
  int64_t skip_tokens = 0;
  absl::Time deadline = absl::InfiniteFuture();

 private:
  friend class Scheduler;
  friend class Generator;

  int64_t unsent_ = 0;
  bool cancelled_ = false;
};

}  // namespace rondo
