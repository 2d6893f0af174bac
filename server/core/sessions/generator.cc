#include "server/core/sessions/generator.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "server/core/record.h"

namespace rondo {

Generator::Generator(const Append& prompt, GenerateSettings settings, absl::Time now)
    : request_id_(prompt.request_id),
      request_digest_(DigestOf(prompt, settings)),
      has_session_(!prompt.session.id.empty()),
      top_tokens_(settings.top_tokens),
      seed_(settings.seed),
      has_grammar_(settings.grammar != nullptr),
      rules_(std::move(settings)),
      waiting_since_(now) {}

void Generator::Replay(const Generation& generation, GenerateCall& call) {
  const auto tokens = std::span(generation.tokens).subspan(call.skip_tokens);
  if (tokens.empty()) return;
  call.unsent_ += std::ssize(tokens);
  const size_t top_tokens = generation.top.size() / generation.tokens.size();
  call.OnTokens({.tokens = tokens,
                 .top = std::span(generation.top).last(tokens.size() * top_tokens),
                 .epoch = generation.epoch,
                 .position = generation.end()});
}

void Generator::Finish(const Generation& generation, int64_t cached_tokens, GenerateCall& call) {
  call.session_ = nullptr;
  call.stop_string = generation.stop_string;
  call.OnEnded(
      {.epoch = generation.epoch, .position = generation.end(), .cached_tokens = cached_tokens},
      generation.finish);
}

void Generator::Attach(std::shared_ptr<GenerateCall> call, Session& session) {
  call->session_ = &session;
  calls_.push_back(std::move(call));
}

Generation Generator::Start(const Answer& where, const AppendTimes& times) {
  started_ = true;
  cached_tokens_ = where.cached_tokens;
  calls_.front()->OnPromptCommitted(times);
  return {.request_id = request_id_,
          .request_digest = request_digest_,
          .epoch = where.epoch,
          .start = where.position,
          .seed = seed_};
}

void Generator::Resume(const Generation& generation) {
  started_ = true;
  for (const SampledToken& token : generation.tokens) rules_.Add(token.id);
}

void Generator::LookUpIn(std::span<const int32_t> context) {
  lookup_.emplace(context, tokens_left());
}

bool Generator::HasReader(int64_t max_unsent_tokens, absl::Time now) {
  if (paused_) waiting_since_ = now;  // A slow client's pause is no part of a token's latency.
  paused_ = std::ranges::all_of(
      calls_, [&](const auto& call) { return call->unsent_ >= max_unsent_tokens; });
  return !paused_;
}

Step Generator::NextStep(Speculation* speculation, int64_t room) {
  if (!unconsumed_) return {};
  Step step{.ids = {unconsumed_->scored.token.id}};
  if (speculation == nullptr || unconsumed_->finish != FinishReason::kUnfinished) return step;

  // The step consumes a token and its guesses, and draws one more.
  const auto most = static_cast<int>(
      std::clamp<int64_t>(std::min(tokens_left() - 1, room - 2), 0, kMaxDecodeTokens - 1));
  // A grammar must see the guesses before the step starts.
  if (speculation->has_head() && !has_grammar_) {
    step.head_guesses = std::min(speculation->GuessesByHead(), most);
  } else {
    step.ids.resize(1 + std::min(speculation->GuessesByLookup(lookup_->accuracy()), most));
    if (!lookup_->Guess(std::span(step.ids).subspan(1))) step.ids.resize(1);
  }
  speculation->NoteGuesses(step.tokens() - 1);
  return step;
}

bool Generator::IsAtLastStep() const {
  if (draw_failed_) return true;
  return has_session_ ? unconsumed_->finish != FinishReason::kUnfinished : tokens_left() == 1;
}

bool Generator::MayRunAhead(const Speculation* speculation, int64_t max_unsent_tokens) const {
  const auto has_room = [&](const auto& call) { return call->unsent_ + 1 < max_unsent_tokens; };
  if (has_grammar_ || std::ranges::none_of(calls_, has_room)) return false;
  if (speculation == nullptr) return true;
  // Guesses that are worth making save more time than running ahead does.
  if (speculation->has_head()) return !speculation->HeadWouldGuess();
  return !lookup_->matched_lately() || speculation->GuessesByLookup(lookup_->accuracy()) == 0;
}

Draws Generator::DrawsOf(const Step& step) {
  if (!unconsumed_) return rules_.Next({});
  if (unconsumed_->finish != FinishReason::kUnfinished) return {};
  Draws draws = rules_.Next(std::span(step.ids).subspan(1));
  draws.count += step.head_guesses;
  return draws;
}

int64_t Generator::Take(std::span<const int32_t> ran, const ScoredToken* draws,
                        Generation& generation, absl::Time now) {
  for (int64_t kept = ran.empty() ? 0 : 1;; ++kept, ++draws) {
    if (has_session_ && kept > 0) Report(generation, now);
    unconsumed_.reset();
    if (generation.finish != FinishReason::kUnfinished) return kept;

    const int32_t id = draws->token.id;
    draw_failed_ = id == kNoToken;
    if (draw_failed_) return kept;
    unconsumed_ = {.scored = *draws, .finish = rules_.Add(id)};
    if (lookup_) lookup_->Add(id);
    if (!has_session_) Report(generation, now);

    const bool was_guessed = kept < std::ssize(ran) && ran[kept] == id;
    if (!was_guessed) return kept;
  }
}

void Generator::Report(Generation& generation, absl::Time now) {
  const auto& [scored, finish] = *unconsumed_;
  const std::span top = std::span(scored.top).first(top_tokens_);
  generation.tokens.push_back(scored.token);
  if (has_session_) generation.top.insert(generation.top.end(), top.begin(), top.end());
  generation.finish = finish;
  if (finish == FinishReason::kStop) generation.stop_string = rules_.stop_string();

  GeneratedTokens report{.tokens = {&scored.token, 1},
                         .top = top,
                         .epoch = generation.epoch,
                         .position = generation.end(),
                         .cached_tokens = cached_tokens_,
                         .latency = now - std::exchange(waiting_since_, now),
                         .first = generation.tokens.size() == 1};
  for (const auto& call : calls_) {
    ++call->unsent_;
    call->OnTokens(report);
    report.latency.reset();
  }
}

std::optional<Refusal> Generator::WhyAbandoned(absl::Time now) const {
  if (draw_failed_) return rules_.WhyNoToken();
  std::optional<Refusal> why;
  for (const auto& call : calls_) {
    why = WhyCallerLeft(call->cancelled_, call->deadline, now);
    if (!why) break;
  }
  return why;
}

void Generator::EndAbandonedCalls(const Answer& where, absl::Time now) {
  std::erase_if(calls_, [&](const auto& call) {
    Answer answer = where;
    answer.refusal = WhyCallerLeft(call->cancelled_, call->deadline, now);
    if (!answer.refusal) return false;
    call->session_ = nullptr;
    call->OnEnded(std::move(answer), FinishReason::kUnfinished);
    return true;
  });
}

void Generator::End(const Answer& answer) {
  for (const auto& call : std::exchange(calls_, {})) {
    call->session_ = nullptr;
    call->OnEnded(answer, FinishReason::kUnfinished);
  }
}

void Generator::Finish(const Generation& generation) {
  for (const auto& call : std::exchange(calls_, {})) Finish(generation, cached_tokens_, *call);
}

}  // namespace rondo
