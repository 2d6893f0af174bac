#pragma once

#include <atomic>
#include <cstdint>

#include "server/config/config.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/task_pool.h"
#include "server/shared/regions.h"

namespace rondo {

// What all calls share. It outlives them, and any thread may use it.
struct Environment {
  const Config& config;
  Engine& engine;
  Metrics& metrics;
  Regions regions{config.shared_memory, engine.backend().device_memory()};
  // The outputs of the messages in progress, from admission until they have been written.
  std::atomic<int64_t> unsent_bytes = 0;
  TaskPool replies;    // Builds and sends them.
  TaskPool snapshots;  // Checks whole states, which no reply should have to wait for.
};

}  // namespace rondo
