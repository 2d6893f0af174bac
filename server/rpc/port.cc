#include "server/rpc/port.h"

#include <chrono>
#include <stop_token>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "server/base/address.h"
#include "server/rpc/access.h"

namespace rondo {

absl::StatusOr<std::unique_ptr<Port>> Port::Open(
    const std::string& address, grpc::ServerBuilder& builder,
    const std::shared_ptr<grpc::ServerCredentials>& credentials, AnonymousConnections& anonymous) {
  // To gRPC servers either wildcard means both IPv4 and IPv6.
  const std::string both =
      HostOf(address) == "0.0.0.0" ? absl::StrReplaceAll(address, {{"0.0.0.0", "[::]"}}) : address;
  ABSL_ASSIGN_OR_RETURN(Listener listener, Listener::Bind(both, "gRPC"));
  std::unique_ptr<Port> port(new Port(std::move(listener), anonymous));

  // A connection that never speaks would otherwise hold its place for two minutes.
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
  builder.experimental().AddPassiveListener(credentials, port->intake_);
  port->server_ = builder.BuildAndStart();
  if (port->server_ == nullptr) {
    return absl::InternalError(absl::StrCat("cannot start gRPC on ", address));
  }
  port->thread_ =
      std::jthread([self = port.get()](const std::stop_token& stop) { self->Accept(stop); });
  return port;
}

void Port::Accept(const std::stop_token& stop) {
  const std::stop_callback interrupt(stop, [this] { listener_->Interrupt(); });
  for (std::vector<pollfd> nothing_else; listener_->Wait(nothing_else, -1);) {
    std::optional<Listener::Connection> connection = listener_->Accept();
    if (!connection) continue;
    anonymous_.Add(*connection);
    if (intake_->AcceptConnectedFd(connection->socket.get()).ok()) connection->socket.release();
  }
}

void Port::Close(absl::Duration grace) {
  thread_ = {};
  listener_.reset();
  server_->Shutdown(std::chrono::system_clock::now() + absl::ToChronoMilliseconds(grace));
}

}  // namespace rondo
