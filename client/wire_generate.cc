// The part of wire.h that is about generation.
#include <optional>
#include <string>
#include <vector>

#include "absl/hash/hash.h"
#include "client/wire.h"

namespace rondo::client {
namespace {

const google::protobuf::FieldDescriptor* FieldOf(const SamplingOption& option) {
  return v1::Sampling::descriptor()->FindFieldByName(option.name);
}

void WriteSampling(const Sampling& sampling, v1::Sampling& wire) {
  for (const SamplingOption& option : kSamplingOptions) {
    if (const std::optional<float> value = sampling.*option.member) {
      v1::Sampling::GetReflection()->SetFloat(&wire, FieldOf(option), *value);
    }
  }
  if (sampling.top_k) wire.set_top_k(*sampling.top_k);
  if (sampling.seed) wire.set_seed(*sampling.seed);
  wire.set_use_model_defaults(true);
}

void WriteGrammar(const Grammar& grammar, v1::Grammar& wire) {
  wire.set_after(grammar.after);
  switch (grammar.kind) {
    case Grammar::Kind::kJsonSchema:
      return wire.set_json_schema(grammar.text);
    case Grammar::Kind::kRegex:
      return wire.set_regex(grammar.text);
    case Grammar::Kind::kEbnf:
      return wire.set_ebnf(grammar.text);
    case Grammar::Kind::kStructuralTag:
      return wire.set_structural_tag(grammar.text);
    case Grammar::Kind::kJsonObject:
      return wire.set_json_object(true);
    case Grammar::Kind::kChoice:
      return wire.mutable_choice()->mutable_options()->Assign(grammar.options.begin(),
                                                              grammar.options.end());
  }
}

void WriteControls(const Controls& controls, v1::GenerateRequest& request) {
  request.mutable_stop_strings()->Assign(controls.stop_strings.begin(),
                                         controls.stop_strings.end());
  request.set_min_tokens(controls.min_tokens);
  request.mutable_logit_bias()->insert(controls.logit_bias.begin(), controls.logit_bias.end());
  if (controls.grammar) WriteGrammar(*controls.grammar, *request.mutable_grammar());
  request.set_top_tokens(controls.top_tokens);
  if (controls.prompt_top_tokens) request.set_prompt_top_tokens(*controls.prompt_top_tokens);
}

template <typename Element>
std::vector<Element> VectorOf(const google::protobuf::RepeatedField<Element>& field) {
  return {field.begin(), field.end()};
}

std::vector<TopTokens> VectorOf(const google::protobuf::RepeatedPtrField<v1::TopTokens>& field) {
  std::vector<TopTokens> places;
  places.reserve(field.size());
  for (const v1::TopTokens& top : field) {
    places.push_back({VectorOf(top.token_ids()), VectorOf(top.log_probabilities())});
  }
  return places;
}

Drawn DrawnIn(const auto& wire, uint64_t epoch, uint64_t position) {
  return {.token_ids = VectorOf(wire.token_ids()),
          .log_probabilities = VectorOf(wire.log_probabilities()),
          .finish = static_cast<Finish>(wire.finish_reason()),
          .epoch = epoch,
          .position = static_cast<int64_t>(position),
          .top_tokens = VectorOf(wire.top_tokens()),
          .stop_string = wire.stop_string()};
}

}  // namespace

v1::GenerateRequest ToWire(const SessionGenerate& generate) {
  auto request = Expecting<v1::GenerateRequest>(generate);
  request.set_open(generate.open);
  request.mutable_prompt()->Add(generate.prompt.begin(), generate.prompt.end());
  request.set_max_tokens(generate.max_tokens);
  request.mutable_stop_token_ids()->Add(generate.stop_token_ids.begin(),
                                        generate.stop_token_ids.end());
  request.set_ignore_eos(generate.ignore_eos);
  request.set_skip_tokens(generate.skip_tokens);
  WriteSampling(generate.sampling, *request.mutable_sampling());
  WriteControls(generate.controls, request);
  return request;
}

size_t HashOf(const SessionGenerate& generate) {
  v1::GenerateRequest request = ToWire(generate);
  request.clear_logit_bias();  // A map is serialised in any order.
  return absl::HashOf(request.SerializeAsString(), generate.controls.logit_bias);
}

Sampling FromWire(const v1::Sampling& sampling) {
  Sampling result{.top_k = sampling.top_k()};
  for (const SamplingOption& option : kSamplingOptions) {
    result.*option.member = v1::Sampling::GetReflection()->GetFloat(sampling, FieldOf(option));
  }
  return result;
}

Drawn FromWire(const v1::GenerateResponse& response) {
  Drawn drawn = DrawnIn(response, response.epoch(), response.position());
  drawn.cached_tokens = static_cast<int64_t>(response.cached_tokens());
  drawn.prompt_log_probabilities = VectorOf(response.prompt_log_probabilities());
  drawn.prompt_top_tokens = VectorOf(response.prompt_top_tokens());
  return drawn;
}

LatestGeneration FromWire(const v1::GetSessionResponse& response) {
  const v1::Generation& wire = response.generation();
  return {.session = FromWire(response.session()),
          .request_id = wire.request_id(),
          .drawn = DrawnIn(wire, response.session().epoch(),
                           wire.start_position() + wire.token_ids_size())};
}

}  // namespace rondo::client
