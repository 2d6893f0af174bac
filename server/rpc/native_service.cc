#include "server/rpc/native_service.h"

#include <optional>
#include <string_view>

#include "rondo/v1/rondo.pb.h"
#include "server/rpc/append_reactors.h"
#include "server/rpc/export_reactor.h"
#include "server/rpc/generate_reactor.h"
#include "server/rpc/guarded_service.h"
#include "server/rpc/import_reactor.h"
#include "server/rpc/rewind_reactor.h"
#include "server/rpc/session_calls.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

std::optional<Refusal> RegisterRegion(const Call& call, const v1::RegisterRegionRequest& request) {
  if (request.memory_case() == v1::RegisterRegionRequest::MEMORY_NOT_SET) {
    return Refuse(Reason::kBadRequest, "a region needs a system_key or a cuda_handle");
  }
  std::optional<std::string_view> key;
  if (request.has_system_key()) key = request.system_key();
  return call.environment.regions.Register(call.identity, {.name = request.name(),
                                                           .key = key,
                                                           .ipc_handle = request.cuda_handle(),
                                                           .offset = request.offset(),
                                                           .bytes = request.bytes()});
}

class NativeService final : public GuardedService {
 public:
  NativeService(Environment& environment, const Access& access, const Capacity& capacity)
      : GuardedService("rondo.v1.RondoService", environment, access),
        catalog_(DescribeServer(environment.config, capacity,
                                environment.engine.backend().DescribeDevice())) {
    AddUnary("Append", [](const Call& call, const Bytes& request, Bytes& response) {
      return StartAppend(call, request, response);
    });
    AddBidiStream("AppendStream", [this](const Call& call) { return streams_.Start(call); });
    AddUnary("Rewind", StartRewind);
    AddServerStream<v1::GenerateRequest, Bytes>(
        "Generate",
        [this](const Call& call, const v1::GenerateRequest& request) {
          return StartGenerate(call, catalog_, request);
        },
        GenerateLimits(environment.config.limits, catalog_));
    AddUnary("GetSession", StartGet);
    AddUnary("ListSessions", StartList);
    AddUnary("ForkSession", StartFork);
    AddUnary("SaveSession", StartSave);
    AddUnary("KeepSession", StartKeep);
    AddUnary("CloseSession", StartClose);
    AddServerStream<v1::ExportSessionRequest, v1::ExportSessionResponse>("ExportSession",
                                                                         StartExport);
    AddClientStream<v1::ImportSessionResponse>("ImportSession", StartImport);
    AddUnary("ListModels", [this](const Call& call, const v1::ListModelsRequest&,
                                  v1::ListModelsResponse& response) {
      return StartListModels(call, catalog_, response);
    });
    AddUnary("RegisterRegion", [](const Call& call, const v1::RegisterRegionRequest& request,
                                  v1::RegisterRegionResponse&) {
      return FinishNow(call, RegisterRegion(call, request));
    });
    AddUnary("UnregisterRegion", [](const Call& call, const v1::UnregisterRegionRequest& request,
                                    v1::UnregisterRegionResponse&) {
      call.environment.regions.Unregister(call.identity, request.name());
      return FinishNow(call);
    });
  }

  void EndStreams() override { streams_.EndAll(); }

 private:
  const v1::ListModelsResponse catalog_;
  AppendStreams streams_;
};

}  // namespace

std::unique_ptr<HostedService> MakeNativeService(Environment& environment, const Access& access,
                                                 const Capacity& capacity) {
  return std::make_unique<NativeService>(environment, access, capacity);
}

}  // namespace rondo
