#include "server/gateway/service.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "server/gateway/calls.h"
#include "server/gateway/replies.h"
#include "server/gateway/requests.h"
#include "server/rpc/generate_reactor.h"
#include "server/rpc/generation_relay.h"
#include "server/rpc/guarded_service.h"
#include "server/rpc/wire.h"

namespace rondo::gateway {
namespace {

const v1::ModelInfo* FirstLanguageModel(const v1::ListModelsResponse& catalog) {
  const auto found = std::ranges::find_if(
      catalog.models(), [](const v1::ModelInfo& model) { return model.vocabulary_size() > 0; });
  return found == catalog.models().end() ? nullptr : &*found;
}

Refusal NoLanguageModel() {
  return Refuse(Reason::kUnknownModel, "this server has no language model");
}

// The gateway puts these in place of the fields that its client leaves out. The list does not
// follow kSamplingOptions: it adds top_k, and omits the presence and frequency penalties.
std::string DefaultsAsJson(const v1::Sampling& defaults) {
  return absl::StrFormat(
      R"({"temperature":%.9g,"top_k":%d,"top_p":%.9g,"min_p":%.9g,"repetition_penalty":%.9g})",
      DefaultTemperature(defaults), defaults.top_k(), defaults.has_top_p() ? defaults.top_p() : 1,
      defaults.min_p(), defaults.has_repetition_penalty() ? defaults.repetition_penalty() : 1);
}

// It names no path, since the gateway may see the checkpoint's folder under another.
vllm::GetModelInfoResponse DescribeToGateway(const Limits& limits, const v1::ModelInfo& model) {
  vllm::GetModelInfoResponse info;
  info.set_served_model_name(model.name());
  info.set_is_generation(true);
  info.set_vocab_size(model.vocabulary_size());
  info.set_max_context_length(model.max_context_tokens() > 0 ? model.max_context_tokens()
                                                             : MaxPromptTokens(limits, model));
  *info.mutable_eos_token_ids() = model.stop_token_ids();
  info.set_default_sampling_params_json(DefaultsAsJson(model.default_sampling()));
  return info;
}

class EngineService final : public GuardedService {
 public:
  EngineService(Environment& environment, const Access& access, const Capacity& capacity)
      : GuardedService("vllm.grpc.engine.VllmEngine", environment, access),
        catalog_(DescribeServer(environment.config, capacity, /*device=*/"")) {
    AddServerStream<vllm::GenerateRequest, Bytes>(
        "Generate",
        [this](const Call& call, vllm::GenerateRequest& request) {
          return Generate(call, request);
        },
        GenerateLimits(environment.config.limits, catalog_));
    AddUnary("Abort",
             [this](const Call& call, const vllm::AbortRequest& request, vllm::AbortResponse&) {
               for (const std::string& id : request.request_ids())
                 running_.Abort(call.identity, id);
               return FinishNow(call);
             });
    AddDescriptions();
  }

  void TurnUnready() override { ready_ = false; }

 private:
  void AddDescriptions() {
    // Like gRPC's health service, it asks for no identity.
    AddUnary(
        "HealthCheck",
        [this](const Call& call, const vllm::HealthCheckRequest&,
               vllm::HealthCheckResponse& response) {
          response.set_healthy(ready_ && model_ != nullptr);
          if (model_ == nullptr) response.set_message(NoLanguageModel().message);
          return FinishNow(call);
        },
        Callers::kAnyone);
    AddUnary("GetModelInfo", [this](const Call& call, const vllm::GetModelInfoRequest&,
                                    vllm::GetModelInfoResponse& response) {
      if (model_ == nullptr) return FinishNow(call, NoLanguageModel());
      response = DescribeToGateway(call.environment.config.limits, *model_);
      return FinishNow(call);
    });
    AddUnary("GetServerInfo", [](const Call& call, const vllm::GetServerInfoRequest&,
                                 vllm::GetServerInfoResponse& response) {
      response.set_server_type("rondo");
      // So the gateway leaves room for a model's reasoning in the grammar of a forced tool call.
      response.set_constrained_decoding_start("first_token");
      return FinishNow(call);
    });
  }

  GenerateWriter* Generate(const Call& call, vllm::GenerateRequest& given) {
    if (model_ == nullptr) return FinishNow<GenerateWriter>(call, NoLanguageModel());
    const Model& loaded =
        *std::ranges::find(call.environment.config.models, model_->name(), &Model::name);
    v1::GenerateRequest request;
    std::optional<Refusal> refusal = RestoreDroppedFields(given);
    if (!refusal) refusal = Translate(*model_, loaded.tokens.get(), given, request);
    if (refusal) return FinishNow<GenerateWriter>(call, *refusal);
    const vllm::SamplingParams& params = given.sampling_params();
    const auto request_for = [&](int index) -> const v1::GenerateRequest& {
      if (params.has_seed())
        request.mutable_sampling()->set_seed(SeedOfReply(params.seed(), index));
      return request;
    };
    return StartGenerations(call, catalog_, CountReplies(given), request_for,
                            std::make_unique<ReplyEncoder>(running_, call, given));
  }

  const v1::ListModelsResponse catalog_;
  const v1::ModelInfo* const model_ = FirstLanguageModel(catalog_);
  std::atomic<bool> ready_ = true;
  RunningCalls running_;
};

}  // namespace

std::unique_ptr<HostedService> MakeService(Environment& environment, const Access& access,
                                           const Capacity& capacity) {
  return std::make_unique<EngineService>(environment, access, capacity);
}

}  // namespace rondo::gateway
