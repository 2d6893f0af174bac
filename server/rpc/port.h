#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "grpcpp/passive_listener.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/net/anonymous_connections.h"
#include "server/net/listener.h"

namespace rondo {

// A gRPC server on one address. It accepts connections itself and passes them to gRPC, so that
// AnonymousConnections can track each one until its caller authenticates.
class Port {
 public:
  // `anonymous` must outlive the port.
  static absl::StatusOr<std::unique_ptr<Port>> Open(
      const std::string& address, grpc::ServerBuilder& builder,
      const std::shared_ptr<grpc::ServerCredentials>& credentials, AnonymousConnections& anonymous);

  int number() const { return number_; }

  // Refuses new connections, and cancels the calls that have not ended after so long.
  void Close(absl::Duration grace);

 private:
  Port(Listener listener, AnonymousConnections& anonymous)
      : listener_(std::move(listener)), number_(listener_->port()), anonymous_(anonymous) {}

  void Accept(const std::stop_token& stop);

  std::optional<Listener> listener_;
  const int number_;
  AnonymousConnections& anonymous_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::PassiveListener> intake_;
  std::jthread thread_;
};

}  // namespace rondo
