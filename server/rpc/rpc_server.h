#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/config/capacity.h"
#include "server/config/config.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/access.h"
#include "server/rpc/environment.h"
#include "server/rpc/hosted_service.h"

namespace rondo {

class Port;

// Serves RondoService, health and reflection, on threads of its own. One thread calls its members.
class RpcServer {
 public:
  // All but the capacity must outlive the server.
  RpcServer(const Config& config, const Capacity& capacity, const Access& access, Engine& engine,
            Metrics& metrics);
  ~RpcServer();  // Stops first.

  // Adds a service beside RondoService, before Start. Its calls may use the environment.
  void Host(std::unique_ptr<HostedService> service) { services_.push_back(std::move(service)); }
  Environment& environment() { return environment_; }

  // Starts serving on HOST:PORT, and returns the port.
  absl::StatusOr<int> Start(const std::string& address);

  // Also serves health, and nothing else, in plaintext: Kubernetes' gRPC probes cannot use TLS.
  // It must follow Start.
  absl::StatusOr<int> StartHealth(const std::string& address);

  // Must follow a Start that succeeded. Turns NOT_SERVING, drains the engine, and gives clients the
  // limits' shutdown_grace to read their last replies. Returns the engine's error, if it had one.
  absl::Status Stop();

 private:
  const Access& access_;
  // Before the environment, so that its threads have ended when these go.
  std::vector<std::unique_ptr<HostedService>> services_;  // Those of the main port come first.
  Environment environment_;
  AnonymousConnections probes_;  // The health port's. Nobody is ever identified there.
  std::unique_ptr<Port> port_;
  std::unique_ptr<Port> health_port_;
};

}  // namespace rondo
