#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace rondo {

// XXH3-64. It guards against damage, not forgery.
uint64_t ChecksumOf(std::span<const std::byte> bytes, uint64_t seed = 0);

inline uint64_t ChecksumOf(std::string_view bytes) {
  return ChecksumOf(std::as_bytes(std::span(bytes)));
}

// Sixteen hexadecimal digits, the form that a checksum has in text.
std::string HexOf(uint64_t number);

// ChecksumOf, with the seed 0, of bytes that come in pieces.
class Checksum {
 public:
  Checksum();

  void Add(std::span<const std::byte> bytes);
  uint64_t value() const;

 private:
  struct Free {
    void operator()(XXH3_state_s* state) const;
  };

  std::unique_ptr<XXH3_state_s, Free> state_;
};

}  // namespace rondo
