#include "server/gateway/requests.h"

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_replace.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/message.h"
#include "server/gateway/reasoning.h"

namespace rondo::gateway {
namespace {

constexpr uint32_t kMaxReplies = 128;

// A field that our .proto lacks comes from a newer gateway, and may well change the result.
std::optional<Refusal> CheckFields(const google::protobuf::Message& message,
                                   std::initializer_list<std::string_view> unsupported = {}) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const google::protobuf::FieldDescriptor* field : fields) {
    if (std::ranges::find(unsupported, field->name()) != unsupported.end()) {
      return Refuse(Reason::kBadRequest, field->name(), " is not supported");
    }
  }
  const google::protobuf::UnknownFieldSet& unknown = reflection.GetUnknownFields(message);
  if (unknown.empty()) return std::nullopt;
  return Refuse(Reason::kBadRequest, "field ", unknown.field(0).number(), " of ",
                message.GetDescriptor()->name(), " is unknown to this server");
}

std::optional<Refusal> CheckSupport(const vllm::GenerateRequest& given) {
  const vllm::SamplingParams& params = given.sampling_params();
  if (auto refusal =
          CheckFields(given, {"text", "kv_transfer_params", "kv_transfer_params_json", "mm_inputs",
                              "extra_mm_inputs", "media_refs", "data_parallel_rank"})) {
    return refusal;
  }
  if (auto refusal = CheckFields(given.tokenized())) return refusal;
  if (auto refusal = CheckFields(params, {"truncate_prompt_tokens"})) return refusal;
  if (params.n() > kMaxReplies) {
    return Refuse(Reason::kTooLarge, "n is ", params.n(), ", more than ", kMaxReplies);
  }
  if (params.has_max_tokens() && params.max_tokens() == 0) {
    return Refuse(Reason::kBadRequest, "max_tokens must be at least 1");
  }
  if (params.logprobs() < 0 || params.prompt_logprobs() < 0) {
    return Refuse(Reason::kBadRequest,
                  "logprobs and prompt_logprobs must be counts: all tokens cannot be listed");
  }
  return std::nullopt;
}

// The gateway has already filled in the defaults that GetModelInfo gave it.
v1::Sampling SamplingOf(const vllm::SamplingParams& params, const v1::Sampling& defaults) {
  v1::Sampling sampling;
  sampling.set_temperature(params.has_temperature() ? params.temperature()
                                                    : DefaultTemperature(defaults));
  sampling.set_top_k(params.top_k());
  if (params.top_p() != 0) sampling.set_top_p(params.top_p());
  sampling.set_min_p(params.min_p());
  sampling.set_presence_penalty(params.presence_penalty());
  sampling.set_frequency_penalty(params.frequency_penalty());
  if (params.repetition_penalty() != 0) {
    sampling.set_repetition_penalty(params.repetition_penalty());
  }
  return sampling;
}

void AddGrammar(const vllm::SamplingParams& params, v1::GenerateRequest& request) {
  switch (params.constraint_case()) {
    case vllm::SamplingParams::kJsonSchema:
      return request.mutable_grammar()->set_json_schema(params.json_schema());
    case vllm::SamplingParams::kRegex:
      return request.mutable_grammar()->set_regex(params.regex());
    case vllm::SamplingParams::kGrammar:
      return request.mutable_grammar()->set_ebnf(params.grammar());
    case vllm::SamplingParams::kStructuralTag:
      return request.mutable_grammar()->set_structural_tag(params.structural_tag());
    case vllm::SamplingParams::kJsonObject:
      if (params.json_object()) request.mutable_grammar()->set_json_object(true);
      return;
    case vllm::SamplingParams::kChoice:
      *request.mutable_grammar()->mutable_choice()->mutable_options() = params.choice().choices();
      return;
    case vllm::SamplingParams::CONSTRAINT_NOT_SET:
      return;
  }
}

}  // namespace

std::optional<Refusal> RestoreDroppedFields(vllm::GenerateRequest& request) {
  std::string_view id = request.request_id();
  const size_t start =
      std::min({id.find("{'logit_bias'"), id.find("{'min_tokens'"), id.find("{'return_logprob'")});
  if (start == std::string_view::npos) return std::nullopt;
  id.remove_prefix(start);
  const std::string json = absl::StrReplaceAll(
      id.substr(0, id.rfind('}') + 1),
      {{"'", "\""}, {"'return_logprob':true", R"("logprobs":0,"prompt_logprobs":0)"}});
  vllm::SamplingParams fields;
  if (!google::protobuf::json::JsonStringToMessage(json, &fields).ok()) {
    return Refuse(Reason::kBadRequest,
                  "logit_bias must map token ids to numbers, and min_tokens must be a count");
  }
  request.mutable_sampling_params()->MergeFrom(fields);
  return std::nullopt;
}

std::optional<Refusal> Translate(const v1::ModelInfo& model, const TokenTable* tokens,
                                 const vllm::GenerateRequest& given, v1::GenerateRequest& request) {
  if (auto refusal = CheckSupport(given)) return refusal;
  const vllm::SamplingParams& params = given.sampling_params();
  const auto& prompt = given.tokenized().input_ids();
  request.set_model(model.name());
  // An id beyond 31 bits turns negative, and is refused as that.
  request.mutable_prompt()->Assign(prompt.begin(), prompt.end());
  request.mutable_stop_token_ids()->Assign(params.stop_token_ids().begin(),
                                           params.stop_token_ids().end());
  request.set_max_tokens(params.max_tokens());
  request.set_min_tokens(params.min_tokens());
  request.set_ignore_eos(params.ignore_eos());
  *request.mutable_stop_strings() = params.stop();
  *request.mutable_logit_bias() = params.logit_bias();
  *request.mutable_sampling() = SamplingOf(params, model.default_sampling());
  request.set_top_tokens(params.logprobs());
  if (params.has_prompt_logprobs()) request.set_prompt_top_tokens(params.prompt_logprobs());
  AddGrammar(params, request);
  if (request.has_grammar() && !params.grammar_from_first_token() && tokens != nullptr &&
      OpensReasoning(*tokens, prompt)) {
    StartAfterReasoning(*request.mutable_grammar());
  }
  return std::nullopt;
}

}  // namespace rondo::gateway
