#pragma once

#include <cstdint>
#include <string>

#include "absl/random/random.h"
#include "server/base/checksum.h"

namespace rondo {

// Sixteen hexadecimal digits, for what must be unique but need not be secret.
inline std::string RandomId() {
  thread_local absl::BitGen random;
  return HexOf(absl::Uniform<uint64_t>(random));
}

}  // namespace rondo
