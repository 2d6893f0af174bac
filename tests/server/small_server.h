#pragma once

#include <cstdint>

#include "tests/server/oracle.h"
#include "tests/server/rig.h"

namespace rondo::test {

inline constexpr int64_t kSmallSlot = kPageBytes;
inline constexpr int64_t kMaxContext = 3 * kPageTokens + 9;
inline constexpr char kGuest[] = "guest";  // An identity with a quota of one session.

// The models and limits of one Simulation. It counts the server's moves and saves in `tally`.
Scheduler::Options SmallServer(uint32_t seed, Tally& tally);

}  // namespace rondo::test
