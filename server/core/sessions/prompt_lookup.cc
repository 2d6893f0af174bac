#include "server/core/sessions/prompt_lookup.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace rondo {

PromptLookup::PromptLookup(std::span<const int32_t> context, int64_t more) {
  context = context.last(std::min(context.size(), kMaxContext));
  text_.assign(context.begin(), context.end());
  follows_.resize(std::bit_ceil(std::min(2 * (context.size() + more), kMaxContext)));
  for (size_t end = kMatchTokens; end <= text_.size(); ++end) EntryFor(end) = end;
}

uint32_t& PromptLookup::EntryFor(size_t end) {
  uint64_t hash = 0;
  for (size_t index = end - kMatchTokens; index < end; ++index) {
    hash = (hash + static_cast<uint32_t>(text_[index])) * 0x9e3779b97f4a7c15;
  }
  return follows_[(hash >> 32) & (follows_.size() - 1)];
}

void PromptLookup::Add(int32_t id) {
  constexpr double kWeightOfLatest = 0.2;
  text_.push_back(id);
  if (source_) {
    const bool right = text_[*source_] == id;
    accuracy_ += kWeightOfLatest * ((right ? 1 : 0) - accuracy_);
    source_ = right ? std::optional(*source_ + 1) : std::nullopt;
  }
  if (text_.size() < kMatchTokens) return;

  const size_t earlier = std::exchange(EntryFor(text_.size()), text_.size());
  if (!source_ && earlier > 0) {
    const std::span text(text_);
    const std::span before = text.subspan(earlier - kMatchTokens, kMatchTokens);
    if (std::ranges::equal(before, text.last(kMatchTokens))) source_ = earlier;
  }
  if (source_) lately_until_ = text_.size() + kLateTokens;
}

bool PromptLookup::Guess(std::span<int32_t> guess) const {
  if (!source_) return false;
  // A match near the end is a phrase that repeats.
  const std::span rest = std::span(text_).subspan(*source_);
  for (size_t index = 0; index < guess.size(); ++index) guess[index] = rest[index % rest.size()];
  return true;
}

}  // namespace rondo
