#include "server/rpc/rpc_server.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/status/status_macros.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "server/base/descriptor_limits.h"
#include "server/rpc/health_service.h"
#include "server/rpc/native_service.h"
#include "server/rpc/port.h"
#include "server/rpc/reflection_service.h"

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
          .snapshots = TaskPool("rondo-snapshot", 2)},
      probes_(DescriptorLimits::OfProcess().health_connections / 2) {
  Host(MakeNativeService(environment_, access, capacity));
  for (const char* version : {"v1", "v1alpha"}) {
    Host(MakeReflectionService(version, environment_, access));
  }
  Host(MakeHealthService(environment_, access));
}

RpcServer::~RpcServer() {
  if (port_ != nullptr) Stop().IgnoreError();
}

absl::StatusOr<int> RpcServer::Start(const std::string& address) {
  grpc::ServerBuilder builder;
  SetTransportLimits(environment_.config.limits, builder);
  for (const auto& hosted : services_) builder.RegisterService(&hosted->service());
  ABSL_ASSIGN_OR_RETURN(
      port_, Port::Open(address, builder, access_.credentials(), environment_.anonymous));
  return port_->number();
}

absl::StatusOr<int> RpcServer::StartHealth(const std::string& address) {
  grpc::ServerBuilder builder;
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS,
                             DescriptorLimits::OfProcess().health_connections);
  builder.SetMaxReceiveMessageSize(4096);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 64);
  Host(MakeHealthService(environment_, access_));
  builder.RegisterService(&services_.back()->service());
  ABSL_ASSIGN_OR_RETURN(health_port_,
                        Port::Open(address, builder, grpc::InsecureServerCredentials(), probes_));
  return health_port_->number();
}

absl::Status RpcServer::Stop() {
  for (const auto& hosted : services_) hosted->TurnUnready();
  absl::Status status = environment_.engine.Drain();
  for (const auto& hosted : services_) hosted->EndStreams();
  std::exchange(port_, nullptr)->Close(environment_.config.limits.shutdown_grace);
  if (health_port_ != nullptr) health_port_->Close(absl::ZeroDuration());
  // Waits for late cancellations in the engine's inbox, which refer to the services.
  environment_.engine.CollectStats();
  return status;
}

}  // namespace rondo
