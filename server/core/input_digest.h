// The digest of an append's values, which tells a retry from a request id that was used again.
#pragma once

#include <cstdint>

namespace rondo {

// The host and the device each digest the values that they check, in the way that suits them. A
// digest's lowest two bits say which did, so that a retry which takes the other path is not
// refused.
enum class Digester : uint64_t { kHost = 1, kDevice = 2 };

constexpr uint64_t InputDigest(Digester digester, uint64_t hash) {
  return hash << 2 | static_cast<uint64_t>(digester);
}

// Whether two appends are known to have different values. A digest of 0 is unknown.
constexpr bool InputsDiffer(uint64_t digest, uint64_t other) {
  return digest % 4 == other % 4 && digest != other;
}

}  // namespace rondo
