#pragma once

#include <chrono>

#include "absl/time/time.h"

namespace rondo {

// The time that the scheduler is given. It has nothing to do with the calendar, so setting the
// system's clock expires no session.
inline absl::Time MonotonicNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace rondo
