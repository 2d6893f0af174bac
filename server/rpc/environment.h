#pragma once

#include "server/config/config.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/backlog.h"
#include "server/rpc/periodic.h"
#include "server/rpc/shared_buffer.h"
#include "server/rpc/task_pool.h"
#include "server/rpc/write_watchdog.h"
#include "server/shared/regions.h"

namespace rondo {

// What all calls share. It outlives them, and any thread may use it.
struct Environment {
  const Config& config;
  Engine& engine;
  Metrics& metrics;
  Regions regions{config.shared_memory, engine.backend().device_memory()};
  Periodic region_sweeper{config.shared_memory ? absl::Seconds(1) : absl::InfiniteDuration(),
                          [this] { regions.ReleaseAbandoned(); }};
  Backlog backlog;
  SharedBuffer queue{"max_queued_appends", config.limits.max_queued_appends};
  SharedBuffer staging{"staging_bytes", config.limits.staging_bytes};
  SharedBuffer transfers{"transfer_bytes", config.limits.transfer_bytes};
  SharedBuffer unread_replies{"transport_bytes", config.limits.transport_bytes};
  WriteWatchdog watchdog{config.transfer_stall};
  TaskPool replies;    // Builds and sends them. In between, it may stage a small message.
  TaskPool packers;    // Helps to stage a large message.
  TaskPool snapshots;  // Checks whole states, which no reply should have to wait for.
};

}  // namespace rondo
