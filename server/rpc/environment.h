#pragma once

#include "server/config/config.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/backlog.h"
#include "server/rpc/task_pool.h"
#include "server/shared/regions.h"

namespace rondo {

// What all calls share. It outlives them, and any thread may use it.
struct Environment {
  const Config& config;
  Engine& engine;
  Metrics& metrics;
  Regions regions{config.shared_memory, engine.backend().device_memory()};
  Backlog backlog;
  TaskPool replies;    // Builds and sends them. In between, it may stage a small message.
  TaskPool packers;    // Helps to stage a large message.
  TaskPool snapshots;  // Checks whole states, which no reply should have to wait for.
};

}  // namespace rondo
