#include "server/triton/service.h"

#include <atomic>
#include <optional>
#include <string_view>

#include "inference/inference.grpc.pb.h"
#include "server/rpc/append_reactors.h"
#include "server/rpc/methods.h"
#include "server/rpc/wire.h"
#include "server/shared/regions.h"
#include "server/triton/catalog.h"
#include "server/triton/inference.h"

namespace rondo::triton {
namespace {

using Context = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;
using Triton = inference::GRPCInferenceService;

using ServiceBase =
    ServiceWith<Triton::Service, Triton::WithCallbackMethod_ServerLive,
                Triton::WithCallbackMethod_ServerReady, Triton::WithCallbackMethod_ServerMetadata,
                Triton::WithCallbackMethod_ModelReady, Triton::WithCallbackMethod_ModelMetadata,
                Triton::WithCallbackMethod_ModelConfig, Triton::WithRawCallbackMethod_ModelInfer,
                Triton::WithRawCallbackMethod_ModelStreamInfer,
                Triton::WithCallbackMethod_SystemSharedMemoryRegister,
                Triton::WithCallbackMethod_SystemSharedMemoryUnregister,
                Triton::WithCallbackMethod_SystemSharedMemoryStatus,
                Triton::WithCallbackMethod_CudaSharedMemoryRegister,
                Triton::WithCallbackMethod_CudaSharedMemoryUnregister,
                Triton::WithCallbackMethod_CudaSharedMemoryStatus>::Type;

Reactor* Finished(Context& context, const grpc::Status& status) {
  Reactor* reactor = context.DefaultReactor();
  reactor->Finish(status);
  return reactor;
}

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

class Service final : public ServiceBase, public HostedService {
 public:
  Service(Environment& environment, const Access& access, const Capacity& capacity)
      : environment_(environment),
        access_(access),
        catalog_{.config = environment.config,
                 .server = DescribeServer(environment.config, capacity, /*device=*/"")} {}

  grpc::Service& service() override { return *this; }
  void TurnUnready() override { ready_ = false; }
  void EndStreams() override { streams_.EndAll(); }

 private:
  // For a method that needs no engine. `answer` takes the Call, and may refuse it.
  Reactor* AtOnce(Context& context, auto answer) {
    return Admit(environment_, access_, context, [&](const Call& call) {
      return Finished(context, call.Conclude({.refusal = answer(call)}));
    });
  }

  // The first two are for probes. Like gRPC's health service, they ask for no identity.
  Reactor* ServerLive(Context* context, const inference::ServerLiveRequest* /*request*/,
                      inference::ServerLiveResponse* response) override {
    response->set_live(true);
    return Finished(*context, grpc::Status::OK);
  }

  Reactor* ServerReady(Context* context, const inference::ServerReadyRequest* /*request*/,
                       inference::ServerReadyResponse* response) override {
    response->set_ready(ready_);
    return Finished(*context, grpc::Status::OK);
  }

  Reactor* ServerMetadata(Context* context, const inference::ServerMetadataRequest* /*request*/,
                          inference::ServerMetadataResponse* response) override {
    return AtOnce(*context, [&](const Call&) {
      response->set_name("rondo");
      response->set_version(catalog_.server.version());
      for (const char* name : {"model_configuration", "parameters", "sequence"}) {
        response->add_extensions(name);
      }
      const Config& config = environment_.config;
      if (config.shared_memory) response->add_extensions("system_shared_memory");
      if (config.shared_memory && config.platform.gpu)
        response->add_extensions("cuda_shared_memory");
      return std::nullopt;
    });
  }

  Reactor* ModelReady(Context* context, const inference::ModelReadyRequest* request,
                      inference::ModelReadyResponse* response) override {
    return AtOnce(*context, [&](const Call&) {
      const v1::ModelInfo* model = nullptr;
      response->set_ready(ready_ && !catalog_.Find(request->name(), request->version(), model));
      return std::nullopt;
    });
  }

  Reactor* ModelMetadata(Context* context, const inference::ModelMetadataRequest* request,
                         inference::ModelMetadataResponse* response) override {
    return AtOnce(*context, [&](const Call&) {
      const v1::ModelInfo* model = nullptr;
      std::optional<Refusal> refusal = catalog_.Find(request->name(), request->version(), model);
      if (!refusal) *response = MetadataOf(*model);
      return refusal;
    });
  }

  Reactor* ModelConfig(Context* context, const inference::ModelConfigRequest* request,
                       inference::ModelConfigResponse* response) override {
    return AtOnce(*context, [&](const Call&) {
      const v1::ModelInfo* model = nullptr;
      std::optional<Refusal> refusal = catalog_.Find(request->name(), request->version(), model);
      if (!refusal)
        *response->mutable_config() =
            ConfigOf(*model, environment_.config.limits.idle_timeout.value_or(kStaleAfter));
      return refusal;
    });
  }

  Reactor* ModelInfer(Context* context, const grpc::ByteBuffer* request,
                      grpc::ByteBuffer* response) override {
    return Admit(environment_, access_, *context, [&](const Call& call) {
      return StartAppend(call, *request, *response, InferencesOfOneCall(catalog_, Form::kUnary));
    });
  }

  AppendStreams::Reactor* ModelStreamInfer(Context* context) override {
    return Admit(environment_, access_, *context, [&](const Call& call) {
      return streams_.Start(call, InferencesOfOneCall(catalog_, Form::kStream));
    });
  }

  Reactor* SystemSharedMemoryRegister(
      Context* context, const inference::SystemSharedMemoryRegisterRequest* request,
      inference::SystemSharedMemoryRegisterResponse* /*response*/) override {
    return AtOnce(*context, [&](const Call& call) {
      return environment_.regions.Register(call.identity, {.name = request->name(),
                                                           .key = request->key(),
                                                           .offset = request->offset(),
                                                           .bytes = request->byte_size()});
    });
  }

  Reactor* SystemSharedMemoryUnregister(
      Context* context, const inference::SystemSharedMemoryUnregisterRequest* request,
      inference::SystemSharedMemoryUnregisterResponse* /*response*/) override {
    return AtOnce(*context, [&](const Call& call) {
      return Unregister(call, Memory::kSystem, request->name());
    });
  }

  Reactor* SystemSharedMemoryStatus(
      Context* context, const inference::SystemSharedMemoryStatusRequest* request,
      inference::SystemSharedMemoryStatusResponse* response) override {
    return AtOnce(*context, [&](const Call& call) {
      return Report(call, Memory::kSystem, request->name(), *response,
                    [](const Region::Extent& extent, auto& status) {
                      status.set_key(extent.key);
                      status.set_offset(extent.offset);
                    });
    });
  }

  // The request's device_id is the client's own number for the GPU, which tells us nothing.
  Reactor* CudaSharedMemoryRegister(
      Context* context, const inference::CudaSharedMemoryRegisterRequest* request,
      inference::CudaSharedMemoryRegisterResponse* /*response*/) override {
    return AtOnce(*context, [&](const Call& call) {
      return environment_.regions.Register(call.identity, {.name = request->name(),
                                                           .ipc_handle = request->raw_handle(),
                                                           .bytes = request->byte_size()});
    });
  }

  Reactor* CudaSharedMemoryUnregister(
      Context* context, const inference::CudaSharedMemoryUnregisterRequest* request,
      inference::CudaSharedMemoryUnregisterResponse* /*response*/) override {
    return AtOnce(*context, [&](const Call& call) {
      return Unregister(call, Memory::kCuda, request->name());
    });
  }

  Reactor* CudaSharedMemoryStatus(Context* context,
                                  const inference::CudaSharedMemoryStatusRequest* request,
                                  inference::CudaSharedMemoryStatusResponse* response) override {
    return AtOnce(*context, [&](const Call& call) {
      return Report(call, Memory::kCuda, request->name(), *response, [](const auto&, auto&) {});
    });
  }

  Environment& environment_;
  const Access& access_;
  const Catalog catalog_;
  std::atomic<bool> ready_ = true;
  AppendStreams streams_;
};

}  // namespace

std::unique_ptr<HostedService> MakeService(Environment& environment, const Access& access,
                                           const Capacity& capacity) {
  return std::make_unique<Service>(environment, access, capacity);
}

}  // namespace rondo::triton
