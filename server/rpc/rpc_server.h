#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/config/capacity.h"
#include "server/config/config.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/access.h"

namespace grpc {
class CallbackGenericService;
class Server;
}  // namespace grpc

namespace rondo {

// Serves RondoService, health and reflection, on threads of its own. One thread calls its members.
class RpcServer {
 public:
  // All but the capacity must outlive the server.
  RpcServer(const Config& config, const Capacity& capacity, const Access& access, Engine& engine,
            Metrics& metrics);
  ~RpcServer();  // Stops first.

  // Starts serving on HOST:PORT, and returns the port.
  absl::StatusOr<int> Start(const std::string& address);

  // Also serves health, and nothing else, in plaintext: Kubernetes' gRPC probes cannot use TLS.
  absl::StatusOr<int> StartHealth(const std::string& address);

  // Must follow a Start that succeeded. Turns NOT_SERVING, drains the engine, and gives clients the
  // limits' shutdown_grace to read their last replies. Returns the engine's error, if it had one.
  absl::Status Stop();

 private:
  class Service;

  const Limits& limits_;
  const Access& access_;
  Engine& engine_;
  std::unique_ptr<Service> service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::CallbackGenericService> no_service_;
  std::unique_ptr<grpc::Server> health_server_;
};

}  // namespace rondo
