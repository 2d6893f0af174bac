// The parts of an address of the form HOST:PORT, in which an IPv6 host has brackets.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace rondo {

// "[::1]", of "[::1]:80".
std::string_view HostOf(std::string_view address);

// "::1", of "[::1]:80": the form that system calls take.
std::string BareHostOf(std::string_view address);

// Nothing unless the address has both a host and a valid port.
std::optional<int> PortOf(std::string_view address);

}  // namespace rondo
