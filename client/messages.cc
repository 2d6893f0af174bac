#include "client/messages.h"

#include "absl/random/random.h"
#include "absl/strings/str_format.h"

namespace rondo::client {

std::string NewRequestId() {
  absl::BitGen random;
  return absl::StrFormat("%016x%08x", random(), random() >> 32);
}

}  // namespace rondo::client
