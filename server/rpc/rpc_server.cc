#include "server/rpc/rpc_server.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "grpc/health/v1/health.pb.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "rondo/v1/rondo.grpc.pb.h"
#include "server/rpc/append_reactors.h"
#include "server/rpc/call_status.h"
#include "server/rpc/environment.h"
#include "server/rpc/rewind_reactor.h"
#include "server/rpc/transfer_reactors.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

using Context = grpc::CallbackServerContext;

// The two forms of Append take and give bytes: see append_codec.h.
using Rondo = v1::RondoService;
using ServiceBase = Rondo::WithRawCallbackMethod_Append<
    Rondo::WithRawCallbackMethod_AppendStream<Rondo::WithCallbackMethod_Rewind<
        Rondo::WithCallbackMethod_GetSession<Rondo::WithCallbackMethod_CloseSession<
            Rondo::WithCallbackMethod_ExportSession<Rondo::WithCallbackMethod_ImportSession<
                Rondo::WithCallbackMethod_ListModels<Rondo::Service>>>>>>>>;

void SetTransportLimits(const Limits& limits, grpc::ServerBuilder& builder) {
  // gRPC's own refusal cannot name our limit or carry a reason, so it is only the backstop.
  constexpr int64_t kOversizeAllowance = 64 * kMiB;
  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_message_bytes + kOversizeAllowance));
  builder.SetResourceQuota(grpc::ResourceQuota("rondo").Resize(limits.transport_bytes));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 4096);
  // A peer that has vanished must not keep its calls' memory for gRPC's default of two hours.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  // Otherwise a second server could bind the same port and take half of the sessions' calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
}

}  // namespace

class RpcServer::Service final : public ServiceBase {
 public:
  Service(const Config& config, const Capacity& capacity, Engine& engine, Metrics& metrics)
      : catalog_(DescribeServer(config, capacity, engine.backend().DescribeDevice())),
        environment_{
            .config = config,
            .engine = engine,
            .metrics = metrics,
            .replies = ReplyPool(std::clamp(std::thread::hardware_concurrency() / 2, 2U, 8U))} {}

  AppendStreams& streams() { return streams_; }

 private:
  grpc::ServerUnaryReactor* Append(Context* context, const grpc::ByteBuffer* request,
                                   grpc::ByteBuffer* response) override {
    return StartAppend(environment_, *context, *request, *response);
  }

  AppendStreams::Reactor* AppendStream(Context* context) override {
    return streams_.Start(environment_, *context);
  }

  grpc::ServerUnaryReactor* Rewind(Context* context, const v1::RewindRequest* request,
                                   v1::RewindResponse* response) override {
    return StartRewind(environment_, *context, *request, *response);
  }

  grpc::ServerUnaryReactor* GetSession(Context* context, const v1::GetSessionRequest* request,
                                       v1::GetSessionResponse* response) override {
    return AskEngine(*context, [=, this](Scheduler& scheduler, absl::Time) {
      SessionKey key;
      if (auto refusal = ReadKey(*request, key)) return refusal;
      const Answer answer = scheduler.Describe(key);
      *response->mutable_session() = DescribeSession(environment_.config, key, answer);
      return answer.refusal;
    });
  }

  grpc::ServerUnaryReactor* CloseSession(Context* context, const v1::CloseSessionRequest* request,
                                         v1::CloseSessionResponse* /*response*/) override {
    return AskEngine(*context, [=, this](Scheduler& scheduler, absl::Time now) {
      SessionKey key;
      if (auto refusal = ReadKey(*request, key)) return refusal;
      return scheduler.Close(key, Epoch{request->epoch()}, now).refusal;
    });
  }

  grpc::ServerWriteReactor<v1::ExportSessionResponse>* ExportSession(
      Context* context, const v1::ExportSessionRequest* request) override {
    return StartExport(environment_, *context, *request);
  }

  grpc::ServerReadReactor<v1::ImportSessionRequest>* ImportSession(
      Context* context, v1::ImportSessionResponse* response) override {
    return StartImport(environment_, *context, *response);
  }

  grpc::ServerUnaryReactor* ListModels(Context* context, const v1::ListModelsRequest* /*request*/,
                                       v1::ListModelsResponse* response) override {
    *response = catalog_;
    return AskEngine(*context, [response](Scheduler& scheduler, absl::Time) {
      const Census census = scheduler.TakeCensus();
      for (int model = 0; model < response->models_size(); ++model) {
        response->mutable_models(model)->set_live_sessions(census.sessions[model]);
      }
      return std::optional<Refusal>();
    });
  }

  std::optional<Refusal> ReadKey(const auto& request, SessionKey& key) const {
    return ReadSessionKey(environment_.config, request.model(), request.session(), key);
  }

  // Runs `ask` on the engine's thread, then finishes the call from the reply pool with the refusal
  // that it returns, if any.
  template <typename Ask>
  grpc::ServerUnaryReactor* AskEngine(Context& context, Ask ask) {
    grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
    environment_.engine.Post([=, this, &context](Scheduler& scheduler, absl::Time now) {
      environment_.replies.Post([this, reactor, &context, refusal = ask(scheduler, now)] {
        reactor->Finish(Conclude(context, environment_.metrics, refusal));
      });
    });
    return reactor;
  }

  const v1::ListModelsResponse catalog_;
  AppendStreams streams_;
  Environment environment_;
};

RpcServer::RpcServer(const Config& config, const Capacity& capacity, Engine& engine,
                     Metrics& metrics)
    : limits_(config.limits),
      engine_(engine),
      service_(std::make_unique<Service>(config, capacity, engine, metrics)) {}

RpcServer::~RpcServer() = default;

absl::StatusOr<int> RpcServer::Start(const std::string& address) {
  grpc::EnableDefaultHealthCheckService(true);
  google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();

  int port = 0;
  grpc::ServerBuilder builder;
  SetTransportLimits(limits_, builder);
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  builder.RegisterService(service_.get());
  server_ = builder.BuildAndStart();
  if (server_ == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen for gRPC on ", address,
                     ": the port is in use or not permitted, or the address is not this host's"));
  }
  server_->GetHealthCheckService()->SetServingStatus(v1::RondoService::service_full_name(), true);
  return port;
}

absl::Status RpcServer::Stop() {
  server_->GetHealthCheckService()->Shutdown();
  engine_.Drain().IgnoreError();
  service_->streams().EndAll();
  server_->Shutdown(std::chrono::system_clock::now() +
                    absl::ToChronoMilliseconds(limits_.shutdown_grace));
  // Late cancellations may still be in the engine's inbox, and they refer to the service.
  return engine_.Drain();
}

}  // namespace rondo
