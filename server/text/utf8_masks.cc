#include "server/text/utf8_masks.h"

#include <cstddef>

namespace rondo {
namespace {

Utf8State AfterLeadingByte(uint8_t byte) {
  using enum Utf8State;
  if (byte < 0x80) return kBetween;
  if (byte < 0xc2 || byte > 0xf4) return kInvalid;
  if (byte < 0xe0) return kOneLeft;
  if (byte == 0xe0) return kAfterE0;
  if (byte == 0xed) return kAfterED;
  if (byte < 0xf0) return kTwoLeft;
  if (byte == 0xf0) return kAfterF0;
  return byte == 0xf4 ? kAfterF4 : kThreeLeft;
}

Utf8State AfterByte(Utf8State state, uint8_t byte) {
  using enum Utf8State;
  const auto within = [byte](uint8_t least, uint8_t greatest, Utf8State next) {
    return byte >= least && byte <= greatest ? next : kInvalid;
  };
  switch (state) {
    case kBetween:
      return AfterLeadingByte(byte);
    case kOneLeft:
      return within(0x80, 0xbf, kBetween);
    case kTwoLeft:
      return within(0x80, 0xbf, kOneLeft);
    case kThreeLeft:
      return within(0x80, 0xbf, kTwoLeft);
    case kAfterE0:
      return within(0xa0, 0xbf, kOneLeft);
    case kAfterED:
      return within(0x80, 0x9f, kOneLeft);
    case kAfterF0:
      return within(0x90, 0xbf, kTwoLeft);
    case kAfterF4:
      return within(0x80, 0x8f, kTwoLeft);
    case kInvalid:
      break;
  }
  return kInvalid;
}

}  // namespace

Utf8State Advance(Utf8State state, std::string_view bytes) {
  for (size_t at = 0; at < bytes.size() && state != Utf8State::kInvalid; ++at) {
    state = AfterByte(state, bytes[at]);
  }
  return state;
}

Utf8Masks::Utf8Masks(const std::vector<std::string>& token_bytes) {
  for (size_t state = 0; state < masks_.size(); ++state) {
    masks_[state].resize((token_bytes.size() + 31) / 32);
    for (size_t id = 0; id < token_bytes.size(); ++id) {
      if (Advance(static_cast<Utf8State>(state), token_bytes[id]) == Utf8State::kInvalid) continue;
      masks_[state][id / 32] |= 1U << (id % 32);
    }
  }
}

}  // namespace rondo
