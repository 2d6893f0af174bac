// The part of Session that generates.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <iterator>
#include <thread>

#include "absl/hash/hash.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "client/ledger.h"
#include "client/reason.h"
#include "client/session.h"

namespace rondo::client {
namespace {

void Extend(Generated& generated, const Drawn& drawn) {
  std::ranges::copy(drawn.token_ids, std::back_inserter(generated.token_ids));
  std::ranges::copy(drawn.log_probabilities, std::back_inserter(generated.log_probabilities));
  generated.finish = drawn.finish;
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
  const Sampling& sampling = options.sampling;
  if (!std::isfinite(sampling.temperature) || sampling.temperature < 0) {
    return refuse(Reason::kBadRequest, "temperature must be finite and not negative");
  }
  if (sampling.top_p > 0 && sampling.top_p <= 1) return absl::OkStatus();
  return refuse(Reason::kBadRequest, "top_p must be above 0 and at most 1");
}

std::vector<int32_t> StopTokens(const ModelInfo& model, const GenerateOptions& options) {
  std::vector<int32_t> ids = options.stop_token_ids;
  if (options.ignore_eos) return ids;
  for (const int32_t id : model.stop_token_ids) {
    if (std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
  }
  return ids;
}

// The tokens of a prompt that go before its last message.
int64_t TokensAhead(const ModelInfo& model, int64_t tokens) {
  int64_t left = tokens;
  while (FirstMessageTokens(model, left) < left) left -= FirstMessageTokens(model, left);
  return tokens - left;
}

// The server notices the end of a call a little after the client does.
absl::StatusOr<LatestGeneration> AwaitHalt(const Client& client, const std::string& model,
                                           const std::string& id, const Ledger& ledger) {
  constexpr std::chrono::milliseconds kPollPeriod{5};
  const Deadline deadline = Deadline::clock::now() + client.policy().timeout;
  while (Deadline::clock::now() < deadline) {
    ABSL_ASSIGN_OR_RETURN(LatestGeneration latest, client.GetGeneration(model, id));
    if (!latest.session.generating || !ledger.IsOwnRequest(latest.request_id)) return latest;
    std::this_thread::sleep_for(kPollPeriod);
  }
  return absl::DeadlineExceededError("the generation did not stop in time");
}

}  // namespace

Generated Session::Generate(std::span<const int32_t> prompt, const GenerateOptions& options) {
  Generated generated;
  const auto take = [&](const Drawn& drawn) {
    Extend(generated, drawn);
    if (options.on_tokens && !drawn.token_ids.empty()) options.on_tokens(drawn.token_ids);
  };
  generated.status = Exclusively([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(Check(model_, position(), prompt, options));
    // The prompt is cut as an append's would be, and its last piece goes with the generation. That
    // never opens the session, or a retry after a crash could start it again from zeros.
    const int64_t ahead = TokensAhead(model_, std::ssize(prompt));
    if (ahead > 0 || epoch() == 0) {
      Progress progress;
      ABSL_RETURN_IF_ERROR(AppendIds(
          prompt.first(ahead),
          {.should_stop = options.should_stop, .on_progress = options.on_progress}, progress));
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
  const auto& [temperature, top_k, top_p, seed] = options.sampling;
  const std::vector<int32_t> stops = StopTokens(model_, options);
  const size_t content = absl::HashOf(absl::MakeConstSpan(prompt), options.max_tokens, stops,
                                      temperature, top_k, top_p, seed);
  const SessionGenerate generate{.model = model_.name,
                                 .session = id_,
                                 .epoch = epoch(),
                                 .position = position(),
                                 .request_id = ledger_->NextRequestId(content),
                                 .prompt = prompt,
                                 .max_tokens = options.max_tokens,
                                 .sampling = options.sampling,
                                 .stop_token_ids = stops,
                                 .effort = EffortOf(model_, std::ssize(prompt))};

  bool stopped = false;
  const absl::Status status = client_.Generate(generate, [&](const Drawn& drawn) {
    ledger_->Confirm(drawn.position);
    take(drawn);
    stopped = options.should_stop && options.should_stop();
    return !stopped;
  });
  return stopped && !status.ok() ? FetchUnseen(take) : status;
}

absl::Status Session::FetchUnseen(absl::FunctionRef<void(const Drawn&)> take) {
  if (epoch() == 0) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(LatestGeneration latest, AwaitHalt(client_, model_.name, id_, *ledger_));
  Drawn& drawn = latest.drawn;
  if (drawn.epoch == epoch() && ledger_->IsOwnRequest(latest.request_id) &&
      drawn.position > position()) {
    const auto keep_unseen = [unseen = drawn.position - position()](auto& values) {
      values.erase(values.begin(), values.end() - std::min(unseen, std::ssize(values)));
    };
    keep_unseen(drawn.token_ids);
    keep_unseen(drawn.log_probabilities);
    ledger_->Confirm(drawn.position);
    take(drawn);
  }
  if (latest.session.epoch == epoch() && latest.session.position == position()) {
    return absl::OkStatus();
  }
  // The refusal says whether it was rolled back, or moved by another.
  return Commit({.session = this}).status;
}

}  // namespace rondo::client
