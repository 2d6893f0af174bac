// How a Triton sequence is told from a native session: by a prefix on the id of the request that
// opened it, which every save and every move between replicas already carries.
#pragma once

#include <string_view>

namespace rondo {

// Not UTF-8, so no native request's id can start with it.
inline constexpr std::string_view kSequencePrefix = "\xFF";

constexpr bool OpensSequence(std::string_view request_id) {
  return request_id.starts_with(kSequencePrefix);
}

}  // namespace rondo
