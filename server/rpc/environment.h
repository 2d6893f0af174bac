#pragma once

#include <algorithm>
#include <thread>

#include "server/base/descriptor_limits.h"
#include "server/base/periodic.h"
#include "server/base/task_pool.h"
#include "server/config/config.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/net/anonymous_connections.h"
#include "server/rpc/backlog.h"
#include "server/rpc/fair_share.h"
#include "server/rpc/write_watchdog.h"
#include "server/shared/regions.h"
#include "server/text/grammar/compiler.h"

namespace rondo {

// What all calls share. It outlives them, and any thread may use it.
struct Environment {
  const Config& config;
  Engine& engine;
  Metrics& metrics;
  Regions regions{config.shared_memory, engine.backend().device_memory()};
  Periodic region_sweeper{"rondo-regions", absl::Seconds(1),
                          [this] { regions.ReleaseAbandoned(); }};
  // Callers that have not authenticated may hold at most half of the main port's connections.
  AnonymousConnections anonymous{
      static_cast<size_t>(DescriptorLimits::OfProcess().client_connections / 2)};
  Backlog backlog;
  FairShare queue{"max_queued_appends", config.limits.max_queued_appends};
  FairShare staging{"staging_bytes", config.limits.staging_bytes};
  FairShare transfers{"transfer_bytes", config.limits.transfer_bytes};
  FairShare unread_replies{"transport_bytes", config.limits.transport_bytes};
  WriteWatchdog watchdog{config.limits.transfer_stall};
  TaskPool replies;    // Builds and sends replies. In between, it may stage a small message.
  TaskPool packers;    // Helps to stage a large message.
  TaskPool snapshots;  // Checks whole states, which no reply should have to wait for.
  // Works out which tokens grammars allow, while the back end runs a step's stages.
  TaskPool masks{"rondo-mask", std::clamp(std::thread::hardware_concurrency() / 2, 2U, 8U)};
  GrammarCompiler grammars;
};

}  // namespace rondo
