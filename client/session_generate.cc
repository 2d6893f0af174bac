// The part of session.h that generates.
#include <algorithm>
#include <chrono>
#include <iterator>
#include <thread>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/reason.h"
#include "client/sequencer.h"
#include "client/session.h"
#include "client/wire.h"

namespace rondo::client {
namespace {

void Extend(Generated& generated, const Drawn& drawn) {
  const auto extend = [&](auto member) {
    std::ranges::copy(drawn.*member, std::back_inserter(generated.*member));
  };
  extend(&Drawn::token_ids);
  extend(&Drawn::log_probabilities);
  extend(&Drawn::top_tokens);
  extend(&Drawn::prompt_log_probabilities);
  extend(&Drawn::prompt_top_tokens);
  generated.finish = drawn.finish;
  generated.epoch = drawn.epoch;
  generated.position = drawn.position;
  generated.stop_string = drawn.stop_string;
  generated.cached_tokens = std::max(generated.cached_tokens, drawn.cached_tokens);
}

void Take(const Drawn& drawn, const GenerateOptions& options, Generated& generated) {
  Extend(generated, drawn);
  if (options.on_tokens && !drawn.token_ids.empty()) options.on_tokens(drawn.token_ids);
}

// All but the session's part.
SessionGenerate RequestFor(const ModelInfo& model, std::span<const int32_t> prompt,
                           const GenerateOptions& options) {
  return {.model = model.name,
          .prompt = prompt,
          .max_tokens = options.max_tokens,
          .sampling = options.sampling,
          .stop_token_ids = options.stop_token_ids,
          .ignore_eos = options.ignore_eos,
          .controls = options.controls,
          .effort = EffortOf(model, std::ssize(prompt))};
}

// What the server would refuse only once the session is open, or has most of a long prompt.
absl::Status Check(const ModelInfo& model, int64_t position, std::span<const int32_t> prompt,
                   const GenerateOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckTokenIds(model, prompt));
  ABSL_RETURN_IF_ERROR(CheckTokenIds(model, options.stop_token_ids));
  const auto refuse = [](Reason reason, const auto&... pieces) {
    return Failure(absl::StatusCode::kInvalidArgument, reason, absl::StrCat(pieces...));
  };
  if (prompt.empty() && position == 0) {
    return refuse(Reason::kBadRequest, "a generation at position 0 needs a prompt");
  }
  if (options.max_tokens < 1 || options.max_tokens > model.max_generate_tokens) {
    return refuse(options.max_tokens < 1 ? Reason::kBadRequest : Reason::kTooLarge,
                  "max_tokens is ", options.max_tokens, ", not from 1 to max_generate_tokens (",
                  model.max_generate_tokens, ")");
  }
  ABSL_RETURN_IF_ERROR(CheckContext(model, position + std::ssize(prompt) + 1));
  for (const SamplingOption& option : kSamplingOptions) {
    const std::optional<float> value = options.sampling.*option.member;
    if (!value || (*value >= option.min && *value <= option.max)) continue;
    return refuse(Reason::kBadRequest, option.name, " must be ", option.rule, ", not ", *value);
  }
  return absl::OkStatus();
}

// The repetition penalty covers only the request's own prompt. The controls are judged by the
// server, whose refusal must not leave part of the prompt in the session.
bool NeedsWholePrompt(const ModelInfo& model, const GenerateOptions& options) {
  const Sampling& given = options.sampling;
  const float default_penalty =
      given.temperature == 0.0F ? 1 : model.default_sampling.repetition_penalty.value_or(1);
  return given.repetition_penalty.value_or(default_penalty) != 1 || options.controls != Controls();
}

// The tokens of a prompt that go before its last message.
int64_t TokensAhead(const ModelInfo& model, int64_t tokens) {
  int64_t left = tokens;
  while (FirstMessageTokens(model, left) < left) left -= FirstMessageTokens(model, left);
  return tokens - left;
}

// The server notices the end of a call a little after the client does.
absl::StatusOr<LatestGeneration> AwaitHalt(const Client& client, const std::string& model,
                                           const std::string& id, const Sequencer& sequencer) {
  constexpr std::chrono::milliseconds kPollPeriod{5};
  const Deadline deadline = Deadline::clock::now() + client.policy().timeout;
  while (Deadline::clock::now() < deadline) {
    ABSL_ASSIGN_OR_RETURN(LatestGeneration latest, client.GetGeneration(model, id));
    if (!latest.session.generating || !sequencer.IsOwnRequest(latest.request_id)) return latest;
    std::this_thread::sleep_for(kPollPeriod);
  }
  return absl::DeadlineExceededError("the generation did not stop in time");
}

}  // namespace

Generated Generate(const Client& client, const ModelInfo& model, std::span<const int32_t> prompt,
                   const GenerateOptions& options) {
  Generated generated;
  bool stopped = false;
  generated.status = client.Generate(RequestFor(model, prompt, options), [&](const Drawn& drawn) {
    Take(drawn, options, generated);
    stopped = options.should_stop && options.should_stop();
    return !stopped;
  });
  if (stopped) generated.status = absl::OkStatus();
  return generated;
}

Generated Session::Generate(std::span<const int32_t> prompt, const GenerateOptions& options) {
  Generated generated;
  const auto take = [&](const Drawn& drawn) { Take(drawn, options, generated); };
  generated.status = Exclusively([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(Check(model_, position(), prompt, options));
    // The prompt is cut as an append's would be, and its last piece goes with the generation. That
    // never opens the session, or a retry after a crash could start it again from zeros.
    const int64_t ahead =
        NeedsWholePrompt(model_, options) ? 0 : TokensAhead(model_, std::ssize(prompt));
    if (ahead > 0 || epoch() == 0) {
      Progress progress;
      ABSL_RETURN_IF_ERROR(AppendIds(
          prompt.first(ahead),
          {.should_stop = options.should_stop, .on_progress = options.on_progress}, progress));
      generated.cached_tokens = progress.cached_tokens;
    }
    return Draw(prompt.subspan(ahead), options, take);
  });
  return generated;
}

Generated Session::Recover() {
  Generated generated;
  generated.status = Exclusively(
      [&] { return FetchUnseen([&](const Drawn& drawn) { Extend(generated, drawn); }); });
  return generated;
}

absl::Status Session::Draw(std::span<const int32_t> prompt, const GenerateOptions& options,
                           absl::FunctionRef<void(const Drawn&)> take) {
  SessionGenerate generate = RequestFor(model_, prompt, options);
  generate.request_id = sequencer_->NextRequestId(HashOf(generate));
  generate.session = id_;
  generate.epoch = epoch();
  generate.position = position();

  bool stopped = false;
  const absl::Status status = client_.Generate(generate, [&](const Drawn& drawn) {
    sequencer_->Confirm(drawn.position);
    take(drawn);
    stopped = options.should_stop && options.should_stop();
    return !stopped;
  });
  return stopped && !status.ok() ? FetchUnseen(take) : status;
}

absl::Status Session::FetchUnseen(absl::FunctionRef<void(const Drawn&)> take) {
  if (epoch() == 0) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(LatestGeneration latest, AwaitHalt(client_, model_.name, id_, *sequencer_));
  Drawn& drawn = latest.drawn;
  if (drawn.epoch == epoch() && sequencer_->IsOwnRequest(latest.request_id) &&
      drawn.position > position()) {
    KeepLast(drawn, drawn.position - position());
    sequencer_->Confirm(drawn.position);
    take(drawn);
  }
  if (latest.session.epoch == epoch() && latest.session.position == position()) {
    return absl::OkStatus();
  }
  // An empty append gets a refusal that says whether the session was rolled back, or moved by
  // another client.
  return Commit({.session = this}).status;
}

}  // namespace rondo::client
