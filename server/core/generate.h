// A generation as its caller sees it. GenerateRequest in proto/rondo/v1/rondo.proto has the rules.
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
#include "server/core/request.h"

namespace rondo {

class Grammar;      // server/text/grammar.h
class StopStrings;  // server/text/stop_strings.h

struct GenerateSettings {
  int64_t max_tokens = 0;  // From 1 to max_generate_tokens.
  int64_t min_tokens = 0;
  Sampling sampling;
  uint64_t seed = 0;              // A generation that resumes takes Generation::seed instead.
  std::vector<int32_t> stop_ids;  // The request's, and the model's unless it ignores those.
  std::vector<LogitBias> biases;  // In order of id.
  int32_t top_tokens = 0;         // How many of the likeliest to report beside each token drawn.
  std::vector<int32_t> prompt;    // The same ids as in the prompt's payload.
  std::shared_ptr<const StopStrings> stop_strings;  // Either may be null.
  std::shared_ptr<const Grammar> grammar;

  // Hashes of every field that a retry must repeat, as the client sent them: before defaults or a
  // random seed were filled in. format_1_digest is the narrower hash that saved records of format 1
  // hold.
  uint64_t digest = 0;
  uint64_t format_1_digest = 0;
};

enum class FinishReason { kUnfinished, kStop, kLength, kContextFull };

struct Session;

// What a session remembers of its latest generation.
struct Generation {
  Position end() const { return start + std::ssize(tokens); }

  std::string request_id;
  uint64_t request_digest = 0;  // See DigestOf in record.h.
  Epoch epoch{};
  Position start{};  // Just past the prompt.
  std::vector<SampledToken> tokens;
  std::vector<SampledToken> top;  // GenerateSettings::top_tokens for each of those.
  FinishReason finish = FinishReason::kUnfinished;
  uint64_t seed = 0;        // If the request had none, this is the one that was picked for it.
  std::string stop_string;  // The one that ended it, if one did.
};

// Tokens that have committed.
struct GeneratedTokens {
  std::span<const SampledToken> tokens;  // Not empty, and valid only during the call.
  std::span<const SampledToken> top;     // As in a Generation.
  Epoch epoch{};
  Position position{};        // The session's position after these tokens.
  int64_t cached_tokens = 0;  // Prompt tokens that came from the prefix cache.

  // For metrics, set in only one report of each token: the time since the previous token or the end
  // of a pause. For a generation's first token, it is the time since the request was submitted.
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

  // The prompt is an append to a language model, with no draft or rewind. Even with no tokens it
  // has a payload or a refusal. Its output, if its readout gives any, is complete before the first
  // token is reported.
  //
  // If its session's id is empty, the generation has no session. It then starts from nothing, is
  // never taken for a retry, reports each token as soon as it is drawn, and leaves nothing behind.
  Append prompt;
  GenerateSettings settings;
  int64_t skip_tokens = 0;
  absl::Time deadline = absl::InfiniteFuture();
  std::string stop_string;  // As in a Generation. The scheduler sets it before OnEnded.

 private:
  friend class Scheduler;
  friend class Generator;

  Session* session_ = nullptr;  // While it follows a generation.
  int64_t unsent_ = 0;
  bool cancelled_ = false;
};

}  // namespace rondo
