#include "server/core/sessions/draw_rules.h"

#include <algorithm>
#include <utility>

#include "kernels/penalties.h"
#include "kernels/segment.h"
#include "server/text/stop_strings.h"

namespace rondo {

DrawRules::DrawRules(GenerateSettings settings) : settings_(std::move(settings)) {
  const std::vector<int32_t> prompt = std::exchange(settings_.prompt, {});
  if (settings_.sampling.repetition_penalty != 1) {
    for (const int32_t id : prompt) Seen(id);
  }
  if (settings_.grammar) matcher_ = settings_.grammar->Start();
}

FinishReason DrawRules::Add(int32_t id) {
  ++drawn_;
  if (std::ranges::count(settings_.stop_ids, id) > 0) return FinishReason::kStop;
  if (settings_.stop_strings) {
    const std::string_view found = settings_.stop_strings->Add(id, tail_);
    if (!found.empty() && drawn_ >= settings_.min_tokens) {
      stop_string_ = found;
      return FinishReason::kStop;
    }
  }
  if (HasPenalties(settings_.sampling)) ++Seen(id).times_drawn;
  if (matcher_) matcher_->Add(id);
  return tokens_left() > 0 ? FinishReason::kUnfinished : FinishReason::kLength;
}

Draws DrawRules::Next(std::span<const int32_t> guess) {
  Draws draws{.count = static_cast<int32_t>(guess.size()) + 1,
              .sampling = settings_.sampling,
              .seed = settings_.seed,
              .top_tokens = settings_.top_tokens,
              .seen = seen_,
              .biases = settings_.biases,
              .masks = matcher_.get()};
  // Not cut to `count`, since the caller may add draws for guesses that the model makes itself.
  const auto unstoppable =
      static_cast<int32_t>(std::clamp<int64_t>(settings_.min_tokens - drawn_, 0, kMaxDecodeTokens));
  if (matcher_) {
    matcher_->Prepare(guess, unstoppable);
  } else if (unstoppable > 0) {
    draws.banned = settings_.stop_ids;
    draws.banned_draws = unstoppable;
  }
  return draws;
}

Draws DrawRules::AfterNext() {
  Draws draws = Next({});
  draws.banned_draws = std::max(draws.banned_draws - 1, 0);
  return draws;
}

Refusal DrawRules::WhyNoToken() const {
  if (const absl::Status status = matcher_ ? matcher_->status() : absl::OkStatus(); !status.ok()) {
    return Refuse(absl::IsOutOfRange(status) ? Reason::kTooLarge : Reason::kBadRequest,
                  "the grammar ended the generation after ", drawn_, " tokens: ", status.message());
  }
  return Refuse(Reason::kNotFinite, "no token can be drawn: the model's logits are not finite");
}

SeenToken& DrawRules::Seen(int32_t id) {
  const auto [entry, is_new] = seen_index_.try_emplace(id, seen_.size());
  if (is_new) seen_.push_back({.id = id, .times_drawn = 0});
  return seen_[entry->second];
}

}  // namespace rondo
