#include "server/rpc/native_service.h"

#include <optional>
#include <string_view>
#include <type_traits>

#include "rondo/v1/rondo.grpc.pb.h"
#include "server/rpc/append_reactors.h"
#include "server/rpc/export_reactor.h"
#include "server/rpc/generate_reactor.h"
#include "server/rpc/import_reactor.h"
#include "server/rpc/methods.h"
#include "server/rpc/rewind_reactor.h"
#include "server/rpc/session_calls.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

using Context = grpc::CallbackServerContext;
using Rondo = v1::RondoService;

// The two forms of Append take and give bytes: see append_codec.h.
using ServiceBase =
    ServiceWith<Rondo::Service, Rondo::WithRawCallbackMethod_Append,
                Rondo::WithRawCallbackMethod_AppendStream, Rondo::WithCallbackMethod_Rewind,
                Rondo::WithCallbackMethod_Generate, Rondo::WithCallbackMethod_GetSession,
                Rondo::WithCallbackMethod_ListSessions, Rondo::WithCallbackMethod_ForkSession,
                Rondo::WithCallbackMethod_SaveSession, Rondo::WithCallbackMethod_KeepSession,
                Rondo::WithCallbackMethod_CloseSession, Rondo::WithCallbackMethod_ExportSession,
                Rondo::WithCallbackMethod_ImportSession, Rondo::WithCallbackMethod_RegisterRegion,
                Rondo::WithCallbackMethod_UnregisterRegion,
                Rondo::WithCallbackMethod_ListModels>::Type;

grpc::ServerUnaryReactor* FinishNow(const Call& call, const std::optional<Refusal>& refusal) {
  grpc::ServerUnaryReactor* reactor = call.context.DefaultReactor();
  reactor->Finish(call.Conclude({.refusal = refusal}));
  return reactor;
}

class NativeService final : public ServiceBase, public HostedService {
 public:
  NativeService(Environment& environment, const Access& access, const Capacity& capacity)
      : environment_(environment),
        access_(access),
        catalog_(DescribeServer(environment.config, capacity,
                                environment.engine.backend().DescribeDevice())) {}

  grpc::Service& service() override { return *this; }
  void EndStreams() override { streams_.EndAll(); }

 private:
  // Every method starts here.
  template <typename Start>
  std::invoke_result_t<Start, Call> Admit(Context& context, Start start) {
    return rondo::Admit(environment_, access_, context, start);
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

  grpc::ServerUnaryReactor* RegisterRegion(Context* context,
                                           const v1::RegisterRegionRequest* request,
                                           v1::RegisterRegionResponse* /*response*/) override {
    return Admit(*context, [&](const Call& call) {
      if (request->memory_case() == v1::RegisterRegionRequest::MEMORY_NOT_SET) {
        return FinishNow(
            call, Refuse(Reason::kBadRequest, "a region needs a system_key or a cuda_handle"));
      }
      return FinishNow(
          call,
          environment_.regions.Register(
              call.identity, {.name = request->name(),
                              .key = request->has_system_key()
                                         ? std::optional<std::string_view>(request->system_key())
                                         : std::nullopt,
                              .ipc_handle = request->cuda_handle(),
                              .offset = request->offset(),
                              .bytes = request->bytes()}));
    });
  }

  grpc::ServerUnaryReactor* UnregisterRegion(Context* context,
                                             const v1::UnregisterRegionRequest* request,
                                             v1::UnregisterRegionResponse* /*response*/) override {
    return Admit(*context, [&](const Call& call) {
      environment_.regions.Unregister(call.identity, request->name());
      return FinishNow(call, std::nullopt);
    });
  }

  Environment& environment_;
  const Access& access_;
  const v1::ListModelsResponse catalog_;
  AppendStreams streams_;
};

}  // namespace

std::unique_ptr<HostedService> MakeNativeService(Environment& environment, const Access& access,
                                                 const Capacity& capacity) {
  return std::make_unique<NativeService>(environment, access, capacity);
}

}  // namespace rondo
