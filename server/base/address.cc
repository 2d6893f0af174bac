#include "server/base/address.h"

#include <cstdint>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace rondo {

std::string_view HostOf(std::string_view address) { return address.substr(0, address.rfind(':')); }

std::string BareHostOf(std::string_view address) {
  return std::string(absl::StripSuffix(absl::StripPrefix(HostOf(address), "["), "]"));
}

std::optional<int> PortOf(std::string_view address) {
  const std::string_view host = HostOf(address);
  uint32_t port = 0;
  const bool valid = !host.empty() && host != address &&
                     absl::SimpleAtoi(address.substr(host.size() + 1), &port) && port <= UINT16_MAX;
  return valid ? std::optional(static_cast<int>(port)) : std::nullopt;
}

}  // namespace rondo
