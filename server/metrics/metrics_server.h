#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "prometheus/collectable.h"
#include "prometheus/exposer.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"

namespace rondo {

// Serves /metrics over HTTP, on threads of its own, until it is destroyed.
class MetricsServer {
 public:
  // `address` is HOST:PORT. The metrics and the engine must outlive the server.
  static absl::StatusOr<MetricsServer> Start(const std::string& address, Metrics& metrics,
                                             Engine& engine);

  int port() const { return exposer_->GetListeningPorts().front(); }

 private:
  MetricsServer() = default;

  std::shared_ptr<prometheus::Collectable> source_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace rondo
