#include "server/rpc/rpc_server.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "grpc/health/v1/health.pb.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/generic/callback_generic_service.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "rondo/v1/rondo.grpc.pb.h"
#include "server/rpc/append_reactors.h"
#include "server/rpc/call.h"
#include "server/rpc/environment.h"
#include "server/rpc/generate_reactor.h"
#include "server/rpc/rewind_reactor.h"
#include "server/rpc/session_calls.h"
#include "server/rpc/transfer_reactors.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

using Context = grpc::CallbackServerContext;

using Rondo = v1::RondoService;

template <template <typename> typename... Methods>
struct ServiceWith {
  using Type = Rondo::Service;
};

template <template <typename> typename First, template <typename> typename... Rest>
struct ServiceWith<First, Rest...> {
  using Type = First<typename ServiceWith<Rest...>::Type>;
};

// The two forms of Append take and give bytes: see append_codec.h.
using ServiceBase =
    ServiceWith<Rondo::WithRawCallbackMethod_Append, Rondo::WithRawCallbackMethod_AppendStream,
                Rondo::WithCallbackMethod_Rewind, Rondo::WithCallbackMethod_Generate,
                Rondo::WithCallbackMethod_GetSession, Rondo::WithCallbackMethod_ListSessions,
                Rondo::WithCallbackMethod_ForkSession, Rondo::WithCallbackMethod_SaveSession,
                Rondo::WithCallbackMethod_KeepSession, Rondo::WithCallbackMethod_CloseSession,
                Rondo::WithCallbackMethod_ExportSession, Rondo::WithCallbackMethod_ImportSession,
                Rondo::WithCallbackMethod_ListModels>::Type;

// A call of any form that is over before it starts.
template <typename Reactor>
class Refused final : public Reactor {
 public:
  explicit Refused(const grpc::Status& status) { this->Finish(status); }

 private:
  void OnDone() override { delete this; }
};

// Reflection, once it is linked, adds itself to every server.
class WithoutPlugins final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

void SetTransportLimits(const Limits& limits, grpc::ServerBuilder& builder) {
  // gRPC's own refusal cannot name our limit or carry a reason, so it is only the backstop.
  constexpr int64_t kOversizeAllowance = 64 * kMiB;
  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_message_bytes + kOversizeAllowance));
  builder.SetResourceQuota(grpc::ResourceQuota("rondo").Resize(limits.transport_bytes));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 4096);
  // A peer that has vanished must not keep its calls' memory for gRPC's default of two hours.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
}

// Returns the port.
absl::StatusOr<int> Listen(grpc::ServerBuilder& builder, const std::string& address,
                           const std::shared_ptr<grpc::ServerCredentials>& credentials,
                           std::unique_ptr<grpc::Server>& server) {
  // Otherwise a second server could bind the same port and take half of the sessions' calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  int port = 0;
  builder.AddListeningPort(address, credentials, &port);
  server = builder.BuildAndStart();
  if (server == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen for gRPC on ", address,
                     ": the port is in use or not permitted, or the address is not this host's"));
  }
  server->GetHealthCheckService()->SetServingStatus(Rondo::service_full_name(), true);
  return port;
}

}  // namespace

class RpcServer::Service final : public ServiceBase {
 public:
  Service(const Config& config, const Capacity& capacity, const Access& access, Engine& engine,
          Metrics& metrics)
      : catalog_(DescribeServer(config, capacity, engine.backend().DescribeDevice())),
        access_(access),
        environment_{
            .config = config,
            .engine = engine,
            .metrics = metrics,
            .replies = TaskPool("rondo-reply",
                                std::clamp(std::thread::hardware_concurrency() / 2, 2U, 8U)),
            .snapshots = TaskPool("rondo-snapshot", 2)} {}

  AppendStreams& streams() { return streams_; }

 private:
  // Every method starts here, so none can run for a caller without an identity.
  template <typename Start>
  std::invoke_result_t<Start, Call> Admit(Context& context, Start start) {
    using Reactor = std::remove_pointer_t<std::invoke_result_t<Start, Call>>;
    Call call{.environment = environment_, .context = context};
    const std::optional<Refusal> refusal = access_.Identify(context, call.identity);
    return refusal ? new Refused<Reactor>(call.Conclude({.refusal = refusal})) : start(call);
  }

  grpc::ServerUnaryReactor* Append(Context* context, const grpc::ByteBuffer* request,
                                   grpc::ByteBuffer* response) override {
    return Admit(*context,
                 [&](const Call& call) { return StartAppend(call, *request, *response); });
  }

  AppendStreams::Reactor* AppendStream(Context* context) override {
    return Admit(*context, [&](const Call& call) { return streams_.Start(call); });
  }

  grpc::ServerUnaryReactor* Rewind(Context* context, const v1::RewindRequest* request,
                                   v1::RewindResponse* response) override {
    return Admit(*context,
                 [&](const Call& call) { return StartRewind(call, *request, *response); });
  }

  grpc::ServerWriteReactor<v1::GenerateResponse>* Generate(
      Context* context, const v1::GenerateRequest* request) override {
    return Admit(*context, [&](const Call& call) { return StartGenerate(call, *request); });
  }

  grpc::ServerUnaryReactor* GetSession(Context* context, const v1::GetSessionRequest* request,
                                       v1::GetSessionResponse* response) override {
    return Admit(*context, [&](const Call& call) { return StartGet(call, *request, *response); });
  }

  grpc::ServerUnaryReactor* ListSessions(Context* context, const v1::ListSessionsRequest* request,
                                         v1::ListSessionsResponse* response) override {
    return Admit(*context, [&](const Call& call) { return StartList(call, *request, *response); });
  }

  grpc::ServerUnaryReactor* ForkSession(Context* context, const v1::ForkSessionRequest* request,
                                        v1::ForkSessionResponse* response) override {
    return Admit(*context, [&](const Call& call) { return StartFork(call, *request, *response); });
  }

  grpc::ServerUnaryReactor* SaveSession(Context* context, const v1::SaveSessionRequest* request,
                                        v1::SaveSessionResponse* response) override {
    return Admit(*context, [&](const Call& call) { return StartSave(call, *request, *response); });
  }

  grpc::ServerUnaryReactor* KeepSession(Context* context, const v1::KeepSessionRequest* request,
                                        v1::KeepSessionResponse* response) override {
    return Admit(*context, [&](const Call& call) { return StartKeep(call, *request, *response); });
  }

  grpc::ServerUnaryReactor* CloseSession(Context* context, const v1::CloseSessionRequest* request,
                                         v1::CloseSessionResponse* /*response*/) override {
    return Admit(*context, [&](const Call& call) { return StartClose(call, *request); });
  }

  grpc::ServerWriteReactor<v1::ExportSessionResponse>* ExportSession(
      Context* context, const v1::ExportSessionRequest* request) override {
    return Admit(*context, [&](const Call& call) { return StartExport(call, *request); });
  }

  grpc::ServerReadReactor<v1::ImportSessionRequest>* ImportSession(
      Context* context, v1::ImportSessionResponse* response) override {
    return Admit(*context, [&](const Call& call) { return StartImport(call, *response); });
  }

  grpc::ServerUnaryReactor* ListModels(Context* context, const v1::ListModelsRequest* /*request*/,
                                       v1::ListModelsResponse* response) override {
    return Admit(*context,
                 [&](const Call& call) { return StartListModels(call, catalog_, *response); });
  }

  const v1::ListModelsResponse catalog_;
  const Access& access_;
  AppendStreams streams_;
  Environment environment_;
};

RpcServer::RpcServer(const Config& config, const Capacity& capacity, const Access& access,
                     Engine& engine, Metrics& metrics)
    : limits_(config.limits),
      access_(access),
      engine_(engine),
      service_(std::make_unique<Service>(config, capacity, access, engine, metrics)) {
  grpc::EnableDefaultHealthCheckService(true);
}

RpcServer::~RpcServer() {
  if (server_ != nullptr) Stop().IgnoreError();
}

absl::StatusOr<int> RpcServer::Start(const std::string& address) {
  google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  SetTransportLimits(limits_, builder);
  builder.RegisterService(service_.get());
  return Listen(builder, address, access_.credentials(), server_);
}

absl::StatusOr<int> RpcServer::StartHealth(const std::string& address) {
  grpc::ServerBuilder builder;
  builder.SetOption(std::make_unique<WithoutPlugins>());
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
  absl::Status status = engine_.Drain();
  service_->streams().EndAll();
  server_->Shutdown(std::chrono::system_clock::now() +
                    absl::ToChronoMilliseconds(limits_.shutdown_grace));
  server_.reset();
  // With no grace, since a watch of the health would never end by itself.
  if (health_server_ != nullptr) health_server_->Shutdown(std::chrono::system_clock::now());
  // Waits for late cancellations in the engine's inbox, which refer to the service.
  engine_.TakeCensus();
  return status;
}

}  // namespace rondo
