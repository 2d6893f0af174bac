#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rondo {

// Where a text stands within a character, by the table of well-formed sequences in RFC 3629. After
// four of the leading bytes the next has a narrower range, which rules out overlong forms,
// surrogates and code points beyond U+10FFFF.
enum class Utf8State : uint8_t {
  kBetween,
  kOneLeft,
  kTwoLeft,
  kThreeLeft,
  kAfterE0,
  kAfterED,
  kAfterF0,
  kAfterF4,
  kInvalid,
};

Utf8State Advance(Utf8State state, std::string_view bytes);

// For each state, the tokens that keep a text well formed: bit `id % 32` of word `id / 32`.
class Utf8Masks {
 public:
  explicit Utf8Masks(const std::vector<std::string>& token_bytes);

  std::span<const uint32_t> At(Utf8State state) const { return masks_[static_cast<int>(state)]; }

 private:
  std::array<std::vector<uint32_t>, static_cast<int>(Utf8State::kInvalid) + 1> masks_;
};

}  // namespace rondo
