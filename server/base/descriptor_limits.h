// How the process's file descriptors are divided. Clients can make it hold those below, which come
// to three quarters of its limit. The rest are always there for the state folder.
#pragma once

#include <sys/resource.h>

#include <algorithm>

namespace rondo {

struct DescriptorLimits {
  // The first call raises the process's soft limit, often just 1,024, to its hard limit.
  static DescriptorLimits OfProcess() {
    static const int total = [] {
      rlimit limit{};
      getrlimit(RLIMIT_NOFILE, &limit);
      const rlimit raised{.rlim_cur = limit.rlim_max, .rlim_max = limit.rlim_max};
      if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
      constexpr rlim_t kMaxUsed = 1 << 16;  // A connection also takes memory.
      return static_cast<int>(std::min(limit.rlim_cur, kMaxUsed));
    }();
    return {.client_connections = total / 2,
            .health_connections = total / 16,
            .peer_connections = total / 16,
            .regions = total / 8};
  }

  int client_connections;
  int health_connections;
  int peer_connections;
  int regions;
};

}  // namespace rondo
