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

// The server notices the end of a call a little after the client does. A generation is the
// caller's if its request id has the prefix.
absl::StatusOr<LatestGeneration> AwaitHalt(const Client& client, const std::string& model,
                                           const std::string& id, const std::string& prefix) {
  constexpr std::chrono::milliseconds kPollPeriod{5};
  const Deadline deadline = Deadline::clock::now() + client.policy().timeout;
  while (Deadline::clock::now() < deadline) {
    ABSL_ASSIGN_OR_RETURN(LatestGeneration latest, client.GetGeneration(model, id));
    if (!latest.session.generating || !latest.request_id.starts_with(prefix)) return latest;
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
  generated.status = [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(Check(model_, position(), prompt, options));
    // The prompt is cut as an append's would be, and its last piece goes with the generation. That
    // never opens the session, or a retry after a crash could start it again from zeros.
    const int64_t longest = std::max<int64_t>(model_.max_append_tokens, 1);
    const int64_t ahead = prompt.empty() ? 0 : (std::ssize(prompt) - 1) / longest * longest;
    if (ahead > 0 || epoch_ == 0) {
      ABSL_RETURN_IF_ERROR(
          AppendTokens(prompt.first(ahead), {.should_stop = options.should_stop}).status);
    }
    return Draw(prompt.subspan(ahead), options, take);
  }();
  return generated;
}

Generated Session::Recover() {
  Generated generated;
  generated.status = FetchUnseen([&](const Drawn& drawn) { Extend(generated, drawn); });
  return generated;
}

absl::Status Session::Draw(std::span<const int32_t> prompt, const GenerateOptions& options,
                           absl::FunctionRef<void(const Drawn&)> take) {
  const auto& [temperature, top_k, top_p, seed] = options.sampling;
  const SessionGenerate generate{.model = model_.name,
                                 .session = id_,
                                 .epoch = epoch_,
                                 .position = position(),
                                 .request_id = NextRequestId(absl::HashOf(
                                     absl::MakeConstSpan(prompt), options.max_tokens,
                                     options.stop_token_ids, temperature, top_k, top_p, seed)),
                                 .prompt = prompt,
                                 .max_tokens = options.max_tokens,
                                 .sampling = options.sampling,
                                 .stop_token_ids = options.stop_token_ids};

  bool stopped = false;
  const absl::Status status = client_.Generate(generate, [&](const Drawn& drawn) {
    Confirm(drawn.position);
    take(drawn);
    stopped = options.should_stop && options.should_stop();
    return !stopped;
  });
  return stopped && !status.ok() ? FetchUnseen(take) : status;
}

absl::Status Session::FetchUnseen(absl::FunctionRef<void(const Drawn&)> take) {
  if (epoch_ == 0) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(LatestGeneration latest,
                        AwaitHalt(client_, model_.name, id_, request_prefix_));
  Drawn& drawn = latest.drawn;
  if (drawn.epoch == epoch_ && latest.request_id.starts_with(request_prefix_) &&
      drawn.position > position()) {
    const auto keep_unseen = [unseen = drawn.position - position()](auto& values) {
      values.erase(values.begin(), values.end() - std::min(unseen, std::ssize(values)));
    };
    keep_unseen(drawn.token_ids);
    keep_unseen(drawn.log_probabilities);
    Confirm(drawn.position);
    take(drawn);
  }
  if (latest.session.epoch == epoch_ && latest.session.position == position()) {
    return absl::OkStatus();
  }
  return Append({}).status;  // The refusal says whether it was rolled back, or moved by another.
}

void Session::Confirm(int64_t position) {
  confirmed_ = next_ = {.position = position, .appends = confirmed_.appends + 1};
}

}  // namespace rondo::client
