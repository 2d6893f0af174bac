#include "server/triton/service.h"

#include <atomic>
#include <optional>
#include <string_view>

#include "inference/inference.pb.h"
#include "server/rpc/append_reactors.h"
#include "server/rpc/guarded_service.h"
#include "server/rpc/wire.h"
#include "server/shared/regions.h"
#include "server/triton/catalog.h"
#include "server/triton/inference.h"

namespace rondo::triton {
namespace {

enum class Memory { kSystem, kCuda };

// The caller's regions of one kind that have this name, or any if it is empty.
Regions::Named Select(const Call& call, Memory memory, std::string_view name) {
  Regions::Named regions = call.environment.regions.List(call.identity);
  std::erase_if(regions, [&](const auto& entry) {
    const bool on_device = entry.second->on_device() != nullptr;
    return on_device != (memory == Memory::kCuda) || !(name.empty() || name == entry.first);
  });
  return regions;
}

std::optional<Refusal> Unregister(const Call& call, Memory memory, std::string_view name) {
  for (const auto& [each, region] : Select(call, memory, name)) {
    call.environment.regions.Unregister(call.identity, each);
  }
  return std::nullopt;
}

// `describe` adds what only this kind of region has.
std::optional<Refusal> Report(const Call& call, Memory memory, std::string_view name,
                              auto& response, auto describe) {
  for (const auto& [each, region] : Select(call, memory, name)) {
    auto& status = (*response.mutable_regions())[each];
    status.set_name(each);
    status.set_byte_size(region->extent().bytes);
    describe(region->extent(), status);
  }
  if (name.empty() || !response.regions().empty()) return std::nullopt;
  return Refuse(Reason::kUnknownRegion, "no region of this kind is registered as ", Quote(name));
}

class InferenceService final : public GuardedService {
 public:
  InferenceService(Environment& environment, const Access& access, const Capacity& capacity)
      : GuardedService("inference.GRPCInferenceService", environment, access),
        catalog_{.config = environment.config,
                 .server = DescribeServer(environment.config, capacity, /*device=*/"")} {
    AddProbes();
    AddMetadata();
    AddInference();
    AddSystemMemory();
    AddCudaMemory();
  }

  void TurnUnready() override { ready_ = false; }
  void EndStreams() override { streams_.EndAll(); }

 private:
  // Like gRPC's health service, they ask for no identity.
  void AddProbes() {
    AddUnary(
        "ServerLive",
        [](const Call& call, const inference::ServerLiveRequest&,
           inference::ServerLiveResponse& response) {
          response.set_live(true);
          return FinishNow(call);
        },
        Callers::kAnyone);
    AddUnary(
        "ServerReady",
        [this](const Call& call, const inference::ServerReadyRequest&,
               inference::ServerReadyResponse& response) {
          response.set_ready(ready_);
          return FinishNow(call);
        },
        Callers::kAnyone);
  }

  void AddMetadata() {
    AddUnary("ServerMetadata", [this](const Call& call, const inference::ServerMetadataRequest&,
                                      inference::ServerMetadataResponse& response) {
      response.set_name("rondo");
      response.set_version(catalog_.server.version());
      for (const char* name : {"model_configuration", "parameters", "sequence"}) {
        response.add_extensions(name);
      }
      const Config& config = catalog_.config;
      if (config.shared_memory) response.add_extensions("system_shared_memory");
      if (config.shared_memory && config.platform.gpu)
        response.add_extensions("cuda_shared_memory");
      return FinishNow(call);
    });
    AddUnary("ModelReady", [this](const Call& call, const inference::ModelReadyRequest& request,
                                  inference::ModelReadyResponse& response) {
      const v1::ModelInfo* model = nullptr;
      response.set_ready(ready_ && !catalog_.Find(request.name(), request.version(), model));
      return FinishNow(call);
    });
    AddUnary("ModelMetadata",
             [this](const Call& call, const inference::ModelMetadataRequest& request,
                    inference::ModelMetadataResponse& response) {
               const v1::ModelInfo* model = nullptr;
               const auto refusal = catalog_.Find(request.name(), request.version(), model);
               if (!refusal) response = MetadataOf(*model);
               return FinishNow(call, refusal);
             });
    AddUnary("ModelConfig", [this](const Call& call, const inference::ModelConfigRequest& request,
                                   inference::ModelConfigResponse& response) {
      const v1::ModelInfo* model = nullptr;
      const auto refusal = catalog_.Find(request.name(), request.version(), model);
      if (!refusal) {
        *response.mutable_config() =
            ConfigOf(*model, catalog_.config.limits.idle_timeout.value_or(kStaleAfter));
      }
      return FinishNow(call, refusal);
    });
  }

  void AddInference() {
    AddUnary("ModelInfer", [this](const Call& call, const Bytes& request, Bytes& response) {
      return StartAppend(call, request, response,
                         InferencesOfOneCall(catalog_, refused_starts_, Form::kUnary));
    });
    AddBidiStream("ModelStreamInfer", [this](const Call& call) {
      return streams_.Start(call, InferencesOfOneCall(catalog_, refused_starts_, Form::kStream));
    });
  }

  void AddSystemMemory() {
    AddUnary("SystemSharedMemoryRegister",
             [](const Call& call, const inference::SystemSharedMemoryRegisterRequest& request,
                inference::SystemSharedMemoryRegisterResponse&) {
               return FinishNow(call, call.environment.regions.Register(
                                          call.identity, {.name = request.name(),
                                                          .key = request.key(),
                                                          .offset = request.offset(),
                                                          .bytes = request.byte_size()}));
             });
    AddUnary("SystemSharedMemoryUnregister",
             [](const Call& call, const inference::SystemSharedMemoryUnregisterRequest& request,
                inference::SystemSharedMemoryUnregisterResponse&) {
               return FinishNow(call, Unregister(call, Memory::kSystem, request.name()));
             });
    AddUnary("SystemSharedMemoryStatus",
             [](const Call& call, const inference::SystemSharedMemoryStatusRequest& request,
                inference::SystemSharedMemoryStatusResponse& response) {
               const auto describe = [](const Region::Extent& extent, auto& status) {
                 status.set_key(extent.key);
                 status.set_offset(extent.offset);
               };
               return FinishNow(call,
                                Report(call, Memory::kSystem, request.name(), response, describe));
             });
  }

  // A request's device_id is the client's own number for the GPU, which tells us nothing.
  void AddCudaMemory() {
    AddUnary("CudaSharedMemoryRegister",
             [](const Call& call, const inference::CudaSharedMemoryRegisterRequest& request,
                inference::CudaSharedMemoryRegisterResponse&) {
               return FinishNow(call, call.environment.regions.Register(
                                          call.identity, {.name = request.name(),
                                                          .ipc_handle = request.raw_handle(),
                                                          .bytes = request.byte_size()}));
             });
    AddUnary("CudaSharedMemoryUnregister",
             [](const Call& call, const inference::CudaSharedMemoryUnregisterRequest& request,
                inference::CudaSharedMemoryUnregisterResponse&) {
               return FinishNow(call, Unregister(call, Memory::kCuda, request.name()));
             });
    AddUnary("CudaSharedMemoryStatus", [](const Call& call,
                                          const inference::CudaSharedMemoryStatusRequest& request,
                                          inference::CudaSharedMemoryStatusResponse& response) {
      return FinishNow(
          call, Report(call, Memory::kCuda, request.name(), response, [](const auto&, auto&) {}));
    });
  }

  const Catalog catalog_;
  RefusedStarts refused_starts_;
  std::atomic<bool> ready_ = true;
  AppendStreams streams_;
};

}  // namespace

std::unique_ptr<HostedService> MakeService(Environment& environment, const Access& access,
                                           const Capacity& capacity) {
  return std::make_unique<InferenceService>(environment, access, capacity);
}

}  // namespace rondo::triton
