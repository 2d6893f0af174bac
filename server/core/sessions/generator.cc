#include "server/core/sessions/generator.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>

#include "server/core/record.h"
#include "server/core/sessions/work.h"

namespace rondo {
namespace {

// The output function of SplitMix64.
uint64_t Mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace

// The seed is mixed first, or some seeds would give each other's numbers a few positions later.
float UniformAt(uint64_t seed, Position position) {
  const uint64_t bits = Mix(Mix(seed) + (static_cast<uint64_t>(position) + 1) * 0x9e3779b97f4a7c15);
  return static_cast<float>(bits >> 40) * 0x1p-24F;
}

Generator::Generator(const GenerateCall& call, bool started, absl::Time now)
    : request_id_(call.prompt.request_id),
      request_digest_(DigestOf(call.prompt, call.settings)),
      settings_(call.settings),
      submitted_(now),
      started_(started) {}

void Generator::Replay(const Generation& generation, GenerateCall& call) {
  const auto tokens = std::span(generation.tokens).subspan(call.skip_tokens);
  if (tokens.empty()) return;
  call.unsent_ += std::ssize(tokens);
  call.OnTokens({.tokens = tokens, .epoch = generation.epoch, .position = generation.end()});
}

Generation Generator::Start(Epoch epoch, Position position, const AppendTimes& times) {
  started_ = true;
  calls_.front()->OnPromptCommitted(times);
  return {.request_id = request_id_,
          .request_digest = request_digest_,
          .epoch = epoch,
          .start = position};
}

bool Generator::Wanted(int64_t max_unsent_tokens) const {
  return std::ranges::any_of(calls_,
                             [&](const auto& call) { return call->unsent_ < max_unsent_tokens; });
}

Sampling Generator::SamplingAt(Position position) const {
  Sampling sampling = settings_.sampling;
  sampling.uniform = UniformAt(settings_.seed, position);
  return sampling;
}

void Generator::Add(SampledToken token, Generation& generation, absl::Time now) {
  const bool first = generation.tokens.empty();
  generation.tokens.push_back(token);
  if (std::ranges::count(settings_.stop_ids, token.id) > 0) {
    generation.finish = FinishReason::kStop;
  } else if (std::ssize(generation.tokens) >= settings_.max_tokens) {
    generation.finish = FinishReason::kLength;
  }

  GeneratedTokens report{.tokens = {&token, 1},
                         .epoch = generation.epoch,
                         .position = generation.end(),
                         .latency = now - (first ? submitted_ : step_since_),
                         .first = first};
  for (const auto& call : calls_) {
    ++call->unsent_;
    call->OnTokens(report);
    report.latency.reset();
  }
}

std::optional<Refusal> Generator::WhyAbandoned(absl::Time now) const {
  std::optional<Refusal> why;
  for (const auto& call : calls_) {
    why = WhyGone(call->cancelled_, call->deadline, now);
    if (!why) break;
  }
  return why;
}

void Generator::DismissGone(const Answer& where, absl::Time now) {
  std::erase_if(calls_, [&](const auto& call) {
    Answer answer = where;
    answer.refusal = WhyGone(call->cancelled_, call->deadline, now);
    if (!answer.refusal) return false;
    call->OnEnded(std::move(answer), FinishReason::kUnfinished);
    return true;
  });
}

void Generator::End(const Answer& answer, FinishReason finish) {
  for (const auto& call : std::exchange(calls_, {})) call->OnEnded(answer, finish);
}

}  // namespace rondo
