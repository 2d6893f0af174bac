#include "server/rpc/generation_relay.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/round_up.h"
#include "server/base/clock.h"
#include "server/rpc/generate_settings.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"
#include "server/text/grammar/matcher.h"

namespace rondo {
namespace {

Refusal RefusalOfGrammar(const absl::Status& status) {
  Reason reason = Reason::kBadRequest;
  if (absl::IsOutOfRange(status)) reason = Reason::kTooLarge;
  if (absl::IsUnavailable(status)) reason = Reason::kOverloaded;
  return Refuse(reason, "the grammar is refused: ", status.message());
}

// `output` is that of Readout::kScoredTokens.
void AddPromptScores(std::string_view output, int top_tokens, v1::GenerateResponse& response) {
  for (size_t offset = 0; offset < output.size(); offset += sizeof(ScoredToken)) {
    ScoredToken scored;
    std::memcpy(&scored, &output[offset], sizeof(scored));
    response.add_prompt_log_probabilities(scored.token.log_probability);
    if (top_tokens == 0) continue;
    WriteTopTokens(std::span(scored.top).first(offset == 0 ? 0 : top_tokens),
                   *response.add_prompt_top_tokens());
  }
}

}  // namespace

int64_t MaxPromptTokens(const Limits& limits, const v1::ModelInfo& model) {
  constexpr int64_t kLongestPrompt = 1 << 20;
  const int64_t fitting =
      std::min(limits.max_message_bytes, limits.staging_bytes) / sizeof(int32_t);
  return std::max<int64_t>(std::min(kLongestPrompt, fitting), model.max_append_tokens());
}

GenerationRelay::GenerationRelay(const Call& call, absl::AnyInvocable<void()> on_update)
    : environment_(call.environment), identity_(call.identity), on_update_(std::move(on_update)) {
  deadline = call.Deadline();
}

void GenerationRelay::Start(const v1::ListModelsResponse& catalog,
                            const v1::GenerateRequest& request) {
  prompt.refusal = ReadGenerate(environment_.config, identity_, request, *this);
  if (prompt.refusal) {
    settings = {};  // Partly read settings could be taken for a retry's, and resume it wrongly.
    return Submit();
  }
  prompt.refusal = CheckPromptLength(catalog.models(prompt.session.model));
  if (!prompt.refusal) prompt.refusal = StagePrompt(std::as_bytes(std::span(request.prompt())));
  if (request.has_prompt_top_tokens()) scored_prompt_ = prompt.payload;
  prompt_top_tokens_ = static_cast<int>(request.prompt_top_tokens());
  // Even if the prompt found no room, since a retry resumes without one.
  has_grammar_ = request.has_grammar();
  has_grammar_ ? CompileThenSubmit(request.grammar()) : Submit();
}

void GenerationRelay::CompileThenSubmit(const v1::Grammar& grammar) {
  const Model& model = environment_.config.models[prompt.session.model];
  MatchOptions options{.tokens = model.tokens,
                       .stop_ids = settings.stop_ids,
                       .after = grammar.after(),
                       .special_tokens = grammar.has_structural_tag() || grammar.has_ebnf(),
                       .post = std::bind_front(&TaskPool::Post, &environment_.masks)};
  auto on_done = [self = shared_from_this(),
                  options = std::move(options)](const GrammarCompiler::Result& compiled) mutable {
    if (!compiled.ok()) {
      return self->OnEnded({.refusal = RefusalOfGrammar(compiled.status())},
                           FinishReason::kUnfinished);
    }
    self->settings.grammar = MakeGrammar(*compiled, std::move(options));
    self->Submit();
  };
  environment_.grammars.Compile(identity_, *model.tokens, SourceOf(grammar), this,
                                std::move(on_done));
}

void GenerationRelay::Submit() {
  environment_.engine.Post([self = shared_from_this()](Scheduler& scheduler, absl::Time now) {
    scheduler.Submit(self, now);
  });
}

void GenerationRelay::Cancel() {
  if (has_grammar_ && environment_.grammars.Withdraw(this)) {
    return OnEnded(
        {.refusal = Refuse(Reason::kCancelled, "the call ended while its grammar compiled")},
        FinishReason::kUnfinished);
  }
  environment_.engine.Post([self = shared_from_this()](Scheduler& scheduler, absl::Time now) {
    scheduler.Cancel(*self, now);
  });
}

GenerationRelay::Update GenerationRelay::Take() {
  std::unique_lock lock(mutex_);
  if (held_) return {};
  Update update = std::exchange(update_, {});
  lock.unlock();
  if (!update.response) return update;
  unacknowledged_ += update.response->token_ids_size();
  if (const auto scored = std::exchange(scored_prompt_, nullptr)) {
    AddPromptScores(scored->ReadOutput(), prompt_top_tokens_, *update.response);
  }
  return update;
}

void GenerationRelay::Acknowledge() {
  // In batches, since each is a task for the engine. At half the limit, the generation never pauses
  // for one.
  if (2 * unacknowledged_ < environment_.config.limits.max_unsent_tokens) return;
  environment_.engine.Post(
      [self = shared_from_this(), sent = std::exchange(unacknowledged_, 0)](
          Scheduler& scheduler, absl::Time now) { scheduler.Acknowledge(*self, sent, now); });
}

std::optional<Refusal> GenerationRelay::CheckPromptLength(const v1::ModelInfo& model) const {
  const int64_t most = MaxPromptTokens(environment_.config.limits, model);
  if (prompt.tokens <= most) return std::nullopt;
  return Refuse(Reason::kTooLarge, "the prompt has ", prompt.tokens,
                " tokens, more than a prompt's limit (", most, "): append the earlier ones first");
}

std::optional<Refusal> GenerationRelay::StagePrompt(std::span<const std::byte> ids) {
  const Limits& limits = environment_.config.limits;
  const int64_t output_bytes =
      prompt.readout == Readout::kNone ? 0 : prompt.tokens * int64_t{sizeof(ScoredToken)};
  if (output_bytes > limits.max_message_bytes) {
    return Refuse(Reason::kTooLarge, "prompt_top_tokens takes ", output_bytes,
                  " bytes for this prompt, more than max_message_bytes (", limits.max_message_bytes,
                  ")");
  }
  const int64_t output_offset =
      output_bytes == 0 ? std::ssize(ids) : RoundUp(std::ssize(ids), kStagingAlignment);
  const int64_t bytes = output_offset + output_bytes;
  if (auto refusal = CheckStagedSize(limits, bytes)) return refusal;
  if (auto refusal = staging_claim_.Grow(bytes)) return refusal;
  const Lease lease = environment_.engine.append_staging().Allocate(bytes);
  if (lease == nullptr) return StagingFull(limits);
  std::ranges::copy(ids, lease.get());
  prompt.payload = std::make_shared<Payload>(lease, lease.get(),
                                             std::span(lease.get() + output_offset, output_bytes));
  return std::nullopt;
}

void GenerationRelay::OnPromptCommitted(const AppendTimes& times) {
  staging_claim_.Release();
  if (prompt.open && !prompt.session.id.empty()) HoldUntilLogged();
  if (prompt.tokens == 0) return;
  environment_.metrics.RecordCommit(prompt, times, MonotonicNow() - arrival_);
}

void GenerationRelay::HoldUntilLogged() {
  {
    const std::lock_guard lock(mutex_);
    held_ = true;
  }
  environment_.engine.AfterTombstones([self = shared_from_this()] {
    const std::lock_guard lock(self->mutex_);
    self->held_ = false;
    self->WakeSender();
  });
}

void GenerationRelay::WakeSender() {
  if (!held_ && (update_.response || update_.end)) on_update_();
}

// The device is idle from one step's end until the engine starts the next. So tokens are reported
// from a posted task, which runs after that start. The first token is reported at once, for the
// time to first token: no earlier report can still be in the engine's inbox.
void GenerationRelay::OnTokens(const GeneratedTokens& generated) {
  if (generated.first) return Gather(generated);
  const std::span tokens = generated.tokens;
  const std::span top = generated.top;
  environment_.engine.Post(
      [self = shared_from_this(), copy = generated,
       tokens = absl::InlinedVector<SampledToken, 1>(tokens.begin(), tokens.end()),
       top = std::vector(top.begin(), top.end())](Scheduler&, absl::Time) mutable {
        copy.tokens = tokens;
        copy.top = top;
        self->Gather(copy);
      });
}

// The end is posted too, so that it cannot overtake tokens that are still in the inbox.
void GenerationRelay::OnEnded(Answer answer, FinishReason finish) {
  staging_claim_.Release();
  environment_.engine.Post(
      [self = shared_from_this(), answer = std::move(answer), finish](
          Scheduler&, absl::Time) mutable { self->End(std::move(answer), finish); });
}

void GenerationRelay::Gather(const GeneratedTokens& generated) {
  environment_.metrics.RecordGenerated(prompt.session.model, generated);
  const std::lock_guard lock(mutex_);
  v1::GenerateResponse& response = ResponseAt(generated.epoch, generated.position);
  cached_tokens_ = generated.cached_tokens;
  response.set_cached_tokens(cached_tokens_);
  AddTokens(generated.tokens, generated.top, response);
  WakeSender();
}

void GenerationRelay::End(Answer answer, FinishReason finish) {
  if (!answer.refusal) environment_.metrics.RecordFinish(prompt.session.model, finish);
  const std::lock_guard lock(mutex_);
  if (!answer.refusal) {
    v1::GenerateResponse& response = ResponseAt(answer.epoch, answer.position);
    response.set_finish_reason(ToWire(finish));
    response.set_stop_string(stop_string);
    response.set_cached_tokens(cached_tokens_);
  }
  update_.end = std::move(answer);
  WakeSender();
}

v1::GenerateResponse& GenerationRelay::ResponseAt(Epoch epoch, Position position) {
  v1::GenerateResponse& response =
      update_.response ? *update_.response : update_.response.emplace();
  response.set_epoch(static_cast<uint64_t>(epoch));
  response.set_position(static_cast<uint64_t>(position));
  return response;
}

}  // namespace rondo
