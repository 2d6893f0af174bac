#pragma once

namespace grpc {
class Service;
}  // namespace grpc

namespace rondo {

// One of the gRPC services on the main port. See RpcServer::Host.
class HostedService {
 public:
  virtual ~HostedService() = default;

  virtual grpc::Service& service() = 0;

  // Called when health turns NOT_SERVING.
  virtual void TurnUnready() {}

  // Called once the engine has drained. Idle streams would otherwise hold up the server's exit.
  virtual void EndStreams() {}
};

}  // namespace rondo
