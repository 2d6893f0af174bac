#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace rondo {

// Prompt lookup decoding: guesses that the last few tokens will be followed by whatever followed
// them last time. That pays whenever a reply quotes or edits its context.
class PromptLookup {
 public:
  // Only so many of the context's latest tokens are searched.
  static constexpr size_t kMaxContext = 1 << 16;

  // `more` is the most tokens that will be added.
  PromptLookup(std::span<const int32_t> context, int64_t more);

  void Add(int32_t id);

  // Fills `guess`, unless it returns false for lack of a match.
  bool Guess(std::span<int32_t> guess) const;

  // Whether it has had a match within the last few tokens, as it does between a copy's edits.
  bool matched_lately() const { return text_.size() < lately_until_; }

  // How often its next guess has lately been right, whether or not anyone asked for it.
  double accuracy() const { return accuracy_; }

 private:
  static constexpr size_t kMatchTokens = 3;
  static constexpr size_t kLateTokens = 2 * kMatchTokens;

  // The entry of `follows_` for the kMatchTokens before `end`.
  uint32_t& EntryFor(size_t end);

  std::vector<int32_t> text_;
  // A hash table in which a newer place overwrites an older. 0 is none.
  std::vector<uint32_t> follows_;
  std::optional<size_t> source_;  // The place in the text that is being copied.
  size_t lately_until_ = 0;
  double accuracy_ = 0.5;
};

}  // namespace rondo
