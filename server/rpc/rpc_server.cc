#include "server/rpc/rpc_server.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/strings/str_cat.h"
#include "grpcpp/generic/callback_generic_service.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/rpc/native_service.h"
#include "server/rpc/reflection_service.h"
#include "server/store/descriptor_limits.h"

namespace rondo {
namespace {

void SetTransportLimits(const Limits& limits, grpc::ServerBuilder& builder) {
  // gRPC's own refusal cannot name our limit or carry a reason, so it is only the backstop.
  constexpr int64_t kOversizeAllowance = 64 * kMiB;
  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_message_bytes + kOversizeAllowance));
  builder.SetResourceQuota(grpc::ResourceQuota("rondo").Resize(limits.transport_bytes));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 4096);
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS,
                             DescriptorLimits::OfProcess().client_connections);
  // A peer that has vanished must not keep its calls' memory for gRPC's default of two hours.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  // Clients ping to find a connection that has gone silent. By default gRPC would hang up on them.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
}

// Returns the port.
absl::StatusOr<int> Listen(grpc::ServerBuilder& builder, const std::string& address,
                           const std::shared_ptr<grpc::ServerCredentials>& credentials,
                           std::unique_ptr<grpc::Server>& server) {
  // Otherwise a second server could bind the same port and take half of the sessions' calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // A connection that never speaks would otherwise hold its place for two minutes.
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
  int port = 0;
  builder.AddListeningPort(address, credentials, &port);
  server = builder.BuildAndStart();
  if (server == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen for gRPC on ", address,
                     ": the port is in use or not permitted, or the address is not this host's"));
  }
  server->GetHealthCheckService()->SetServingStatus("rondo.v1.RondoService", true);
  return port;
}

}  // namespace

RpcServer::RpcServer(const Config& config, const Capacity& capacity, const Access& access,
                     Engine& engine, Metrics& metrics)
    : access_(access),
      environment_{
          .config = config,
          .engine = engine,
          .metrics = metrics,
          .replies =
              TaskPool("rondo-reply", std::clamp(std::thread::hardware_concurrency() / 2, 2U, 8U),
                       // A CPU back end has better uses for the core.
                       std::chrono::milliseconds(config.platform.gpu ? 2 : 0)),
          .packers = TaskPool("rondo-pack", std::min(std::thread::hardware_concurrency() / 4, 4U)),
          .snapshots = TaskPool("rondo-snapshot", 2)} {
  Host(MakeNativeService(environment_, access, capacity));
  for (const char* version : {"v1", "v1alpha"}) {
    Host(MakeReflectionService(version, environment_, access));
  }
  grpc::EnableDefaultHealthCheckService(true);
}

RpcServer::~RpcServer() {
  if (server_ != nullptr) Stop().IgnoreError();
}

absl::StatusOr<int> RpcServer::Start(const std::string& address) {
  grpc::ServerBuilder builder;
  SetTransportLimits(environment_.config.limits, builder);
  for (const auto& hosted : services_) builder.RegisterService(&hosted->service());
  return Listen(builder, address, access_.credentials(), server_);
}

absl::StatusOr<int> RpcServer::StartHealth(const std::string& address) {
  grpc::ServerBuilder builder;
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS,
                             DescriptorLimits::OfProcess().health_connections);
  builder.SetMaxReceiveMessageSize(4096);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 64);
  // gRPC builds no server without a service. This one answers every call with UNIMPLEMENTED.
  no_service_ = std::make_unique<grpc::CallbackGenericService>();
  builder.RegisterCallbackGenericService(no_service_.get());
  return Listen(builder, address, grpc::InsecureServerCredentials(), health_server_);
}

absl::Status RpcServer::Stop() {
  if (health_server_ != nullptr) health_server_->GetHealthCheckService()->Shutdown();
  server_->GetHealthCheckService()->Shutdown();
  for (const auto& hosted : services_) hosted->TurnUnready();
  absl::Status status = environment_.engine.Drain();
  for (const auto& hosted : services_) hosted->EndStreams();
  server_->Shutdown(std::chrono::system_clock::now() +
                    absl::ToChronoMilliseconds(environment_.config.limits.shutdown_grace));
  server_.reset();
  // With no grace, since a watch of the health would never end by itself.
  if (health_server_ != nullptr) health_server_->Shutdown(std::chrono::system_clock::now());
  // Waits for late cancellations in the engine's inbox, which refer to the services.
  environment_.engine.TakeCensus();
  return status;
}

}  // namespace rondo
