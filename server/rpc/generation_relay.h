#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "absl/functional/any_invocable.h"
#include "rondo/v1/rondo.pb.h"
#include "server/core/generate.h"
#include "server/rpc/call.h"

namespace rondo {

int64_t MaxPromptTokens(const Limits& limits, const v1::ModelInfo& model);

// One GenerateRequest: checks it, gives it to the engine, and gathers what the engine draws until
// the call's sender takes it. It must be owned by a shared_ptr, since the engine holds one too.
class GenerationRelay final : public GenerateCall,
                              public std::enable_shared_from_this<GenerationRelay> {
 public:
  // What has happened since the last Take.
  struct Update {
    std::optional<v1::GenerateResponse> response;
    std::optional<Answer> end;  // Given once, with or after the last response.
  };

  // `on_update` tells the sender to Take. It runs on any thread with the relay locked, so it
  // must not block or call the relay. It has returned for the last time once the end can be taken.
  GenerationRelay(const Call& call, absl::AnyInvocable<void()> on_update);

  // There is always an end, even if the request is refused or cancelled.
  void Start(const v1::ListModelsResponse& catalog, const v1::GenerateRequest& request);

  // Any thread, after Start.
  void Cancel();

  // These two are for one sender at a time.
  Update Take();
  // Says that all tokens taken so far have gone to the client, so that more may be drawn.
  void Acknowledge();

 private:
  std::optional<Refusal> CheckPromptLength(const v1::ModelInfo& model) const;
  std::optional<Refusal> StagePrompt(std::span<const std::byte> ids);
  void CompileThenSubmit(const v1::Grammar& grammar);
  void Submit();

  void OnPromptCommitted(const AppendTimes& times) override;
  void OnTokens(const GeneratedTokens& generated) override;
  void OnEnded(Answer answer, FinishReason finish) override;
  void Gather(const GeneratedTokens& generated);
  void End(Answer answer, FinishReason finish);

  // Holds back the updates until the tombstone log has recorded that the session opened.
  void HoldUntilLogged();

  // Calls `on_update` if the sender has anything to take. Needs the mutex.
  void WakeSender();

  // The response being gathered, which now reaches this position. Needs the mutex.
  v1::GenerateResponse& ResponseAt(Epoch epoch, Position position);

  Environment& environment_;
  const std::string identity_;
  const absl::Time arrival_ = MonotonicNow();
  absl::AnyInvocable<void()> on_update_;
  FairShare::Claim staging_claim_{environment_.staging, identity_};
  bool has_grammar_ = false;
  int64_t unacknowledged_ = 0;  // Only the sender uses it.
  // Holds the prompt's log-probabilities, if they are wanted, until the first response. Only the
  // sender uses it.
  std::shared_ptr<Payload> scored_prompt_;
  int prompt_top_tokens_ = 0;
  int64_t cached_tokens_ = 0;  // Only the engine's thread uses it.

  std::mutex mutex_;
  Update update_;
  bool held_ = false;
};

}  // namespace rondo
