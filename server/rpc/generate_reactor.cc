#include "server/rpc/generate_reactor.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>

#include "server/core/generate.h"
#include "server/engine/clock.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

int64_t MaxPromptTokens(const Limits& limits, const v1::ModelInfo& model) {
  constexpr int64_t kLongestPrompt = 1 << 20;
  const int64_t fitting =
      std::min(limits.max_message_bytes, limits.staging_bytes) / sizeof(int32_t);
  return std::max<int64_t>(std::min(kLongestPrompt, fitting), model.max_append_tokens());
}

// The engine's thread only adds tokens to `gathered_`. One sender at a time, a thread of the reply
// pool or of gRPC, writes all that it finds there as one response.
class GenerateReactor final : public grpc::ServerWriteReactor<v1::GenerateResponse>,
                              public GenerateCall {
 public:
  explicit GenerateReactor(Call call) : call_(std::move(call)) { deadline = call_.Deadline(); }

  // The reactor holds itself until OnDone.
  void Start(std::shared_ptr<GenerateReactor> self, const v1::ListModelsResponse& catalog,
             const v1::GenerateRequest& request) {
    self_ = std::move(self);
    prompt.refusal = ReadGenerate(environment_.config, call_.identity, request, *this);
    if (!prompt.refusal) prompt.refusal = CheckPromptLength(catalog.models(prompt.session.model));
    if (!prompt.refusal) StagePrompt(std::as_bytes(std::span(request.prompt())));
    environment_.engine.Post(
        [self = self_](Scheduler& scheduler, absl::Time now) { scheduler.Submit(self, now); });
  }

 private:
  std::optional<Refusal> CheckPromptLength(const v1::ModelInfo& model) const {
    const int64_t most = MaxPromptTokens(environment_.config.limits, model);
    if (prompt.tokens <= most) return std::nullopt;
    return Refuse(Reason::kTooLarge, "the prompt has ", prompt.tokens,
                  " tokens, more than a prompt's limit (", most,
                  "): append the earlier ones first");
  }

  void StagePrompt(std::span<const std::byte> ids) {
    prompt.refusal = staging_claim_.Grow(std::ssize(ids));
    if (prompt.refusal) return;
    const Lease lease = environment_.engine.append_staging().Allocate(std::ssize(ids));
    if (lease == nullptr) {
      prompt.refusal = StagingFull(environment_.config.limits);
      return;
    }
    std::ranges::copy(ids, lease.get());
    prompt.payload = std::make_shared<Payload>(lease, lease.get(), std::span<std::byte>());
  }

  void OnPromptCommitted(const AppendTimes& times) override {
    staging_claim_.Release();
    if (prompt.tokens == 0) return;
    environment_.metrics.RecordCommit(prompt, times, MonotonicNow() - arrival_);
  }

  void OnTokens(const GeneratedTokens& generated) override {
    environment_.metrics.RecordGenerated(prompt.session.model, generated);
    const std::lock_guard lock(mutex_);
    for (const SampledToken& token : generated.tokens) {
      gathered_.add_token_ids(token.id);
      gathered_.add_log_probabilities(token.log_probability);
    }
    Announce(generated.epoch, generated.position);
  }

  void OnEnded(Answer answer, FinishReason finish) override {
    if (!answer.refusal) environment_.metrics.RecordFinish(prompt.session.model, finish);
    const std::lock_guard lock(mutex_);
    staging_claim_.Release();
    end_ = std::move(answer);
    if (end_->refusal) return WakeSender();
    gathered_.set_finish_reason(ToWire(finish));
    Announce(end_->epoch, end_->position);
  }

  // These two need the mutex.
  void Announce(Epoch epoch, Position position) {
    gathered_.set_epoch(static_cast<uint64_t>(epoch));
    gathered_.set_position(static_cast<uint64_t>(position));
    has_news_ = true;
    WakeSender();
  }

  void WakeSender() {
    if (!std::exchange(sending_, true)) environment_.replies.Post([this] { Send(); });
  }

  void Send() {
    std::unique_lock lock(mutex_);
    if (std::exchange(has_news_, false) && !broken_) {
      response_.Clear();
      response_.Swap(&gathered_);
      lock.unlock();
      watch_->WriteStarted();
      StartWrite(&response_);
    } else if (end_) {
      lock.unlock();
      // Cancelling is how a user stops a reply, so that is no refusal.
      const bool stopped = end_->refusal && end_->refusal->reason == Reason::kCancelled;
      Finish(stopped ? call_.StatusFor(*end_) : call_.Conclude(*end_));
    } else {
      sending_ = false;
    }
  }

  void OnWriteDone(bool ok) override {
    watch_->WriteEnded();
    broken_ = !ok;  // OnCancel then ends the generation.
    // In bulk, since each report is a task for the engine. Half the limit cannot stall it.
    unreported_ += response_.token_ids_size();
    if (ok && 2 * unreported_ >= environment_.config.limits.max_unsent_tokens) {
      environment_.engine.Post(
          [self = self_, sent = std::exchange(unreported_, 0)](
              Scheduler& scheduler, absl::Time now) { scheduler.Acknowledge(*self, sent, now); });
    }
    Send();
  }

  void OnCancel() override {
    environment_.engine.Post(
        [self = self_](Scheduler& scheduler, absl::Time now) { scheduler.Cancel(*self, now); });
  }

  void OnDone() override {
    watch_.reset();
    self_.reset();
  }

  const Call call_;
  Environment& environment_ = call_.environment;
  const absl::Time arrival_ = MonotonicNow();
  std::shared_ptr<GenerateReactor> self_;
  std::optional<WriteWatchdog::Watch> watch_{std::in_place, call_};
  SharedBuffer::Claim staging_claim_{environment_.staging, call_.identity};

  std::mutex mutex_;
  v1::GenerateResponse gathered_;
  bool has_news_ = false;
  bool sending_ = false;
  std::optional<Answer> end_;  // Never changes once it is set.

  // The sender's own.
  v1::GenerateResponse response_;
  int64_t unreported_ = 0;  // Tokens written, of which the scheduler has not been told.
  bool broken_ = false;
};

}  // namespace

MessageLimits GenerateLimits(const Limits& limits, const v1::ListModelsResponse& catalog) {
  constexpr int64_t kMaxBytesPerToken = 5;
  int64_t tokens = 0;
  for (const v1::ModelInfo& model : catalog.models()) {
    if (model.vocabulary_size() > 0) tokens = std::max(tokens, MaxPromptTokens(limits, model));
  }
  return {.bytes = MessageLimits().bytes + tokens * kMaxBytesPerToken,
          .name = "a prompt's limit allows"};
}

grpc::ServerWriteReactor<v1::GenerateResponse>* StartGenerate(Call call,
                                                              const v1::ListModelsResponse& catalog,
                                                              const v1::GenerateRequest& request) {
  const auto reactor = std::make_shared<GenerateReactor>(std::move(call));
  reactor->Start(reactor, catalog, request);
  return reactor.get();
}

}  // namespace rondo
