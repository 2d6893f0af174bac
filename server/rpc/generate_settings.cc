#include "server/rpc/generate_settings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "server/base/checksum.h"
#include "server/core/record.h"
#include "server/model/sampling_options.h"
#include "server/rpc/tensors.h"
#include "server/text/stop_strings.h"

namespace rondo {
namespace {

constexpr int kMaxStopIds = 256;
constexpr int kMaxStopStrings = 64;
constexpr size_t kMaxStopStringBytes = 256;
constexpr int kMaxBiases = 1024;
constexpr float kMaxBias = 100;
constexpr size_t kMaxGrammarBytes = 256 << 10;

std::optional<Refusal> CheckCount(std::string_view field, uint64_t count, uint64_t most,
                                  std::string_view unit) {
  if (count <= most) return std::nullopt;
  return Refuse(Reason::kTooLarge, field, " has ", count, " ", unit, ", more than ", most);
}

std::optional<Refusal> CheckTokenizer(const Model& model, std::string_view field) {
  if (model.tokens != nullptr) return std::nullopt;
  return Refuse(Reason::kBadRequest, "model '", model.name, "' takes no ", field, ": ",
                model.no_tokens_cause);
}

const google::protobuf::FieldDescriptor* FieldOf(const SamplingOption& option) {
  return v1::Sampling::descriptor()->FindFieldByName(option.name);
}

std::optional<Refusal> ReadLengths(const Limits& limits, const v1::GenerateRequest& request,
                                   GenerateSettings& settings) {
  if (request.max_tokens() == 0 && !request.session().empty()) {
    return Refuse(Reason::kBadRequest, "max_tokens must be at least 1");
  }
  if (std::cmp_greater(request.max_tokens(), limits.max_generate_tokens)) {
    return Refuse(Reason::kTooLarge, "max_tokens is ", request.max_tokens(),
                  ", more than max_generate_tokens (", limits.max_generate_tokens, ")");
  }
  settings.max_tokens = request.max_tokens() == 0 ? limits.max_generate_tokens
                                                  : static_cast<int64_t>(request.max_tokens());
  if (std::cmp_greater(request.min_tokens(), settings.max_tokens)) {
    return Refuse(Reason::kBadRequest, "min_tokens is ", request.min_tokens(),
                  ", more than max_tokens (", settings.max_tokens, ")");
  }
  settings.min_tokens = static_cast<int64_t>(request.min_tokens());
  return std::nullopt;
}

// Changes only the members that `given` sets.
std::optional<Refusal> Override(const Model& model, const v1::Sampling& given, Sampling& sampling) {
  const google::protobuf::Reflection& reflection = *v1::Sampling::GetReflection();
  for (const SamplingOption& option : kSamplingOptions) {
    if (!reflection.HasField(given, FieldOf(option))) continue;
    const float value = reflection.GetFloat(given, FieldOf(option));
    if (!option.Allows(value)) {
      return Refuse(Reason::kBadRequest, option.name, " must be ", option.rule, ", not ", value);
    }
    sampling.*option.member = value;
  }
  if (given.has_top_k()) {
    sampling.top_k = static_cast<int32_t>(std::min<int64_t>(given.top_k(), model.vocabulary_size));
  }
  // A device may flush it to zero, and then divide by it.
  if (sampling.temperature < std::numeric_limits<float>::min()) sampling.temperature = 0;
  return std::nullopt;
}

// Protobuf leaves a 0 out unless its sender was built with the field optional, so a Sampling with
// no temperature may well mean 0. That is why such a message must ask for the defaults.
bool TakesDefaults(const v1::GenerateRequest& request) {
  const v1::Sampling& given = request.sampling();
  const bool is_greedy = given.has_temperature() && given.temperature() == 0;
  return !request.has_sampling() || (given.use_model_defaults() && !is_greedy);
}

std::optional<Refusal> ReadSampling(const Model& model, const v1::GenerateRequest& request,
                                    GenerateSettings& settings) {
  thread_local absl::BitGen random;
  const v1::Sampling& given = request.sampling();
  settings.seed = given.has_seed() ? given.seed() : absl::Uniform<uint64_t>(random);
  if (TakesDefaults(request)) settings.sampling = model.default_sampling;
  return Override(model, given, settings.sampling);
}

std::optional<Refusal> ReadStopIds(const Model& model, const v1::GenerateRequest& request,
                                   GenerateSettings& settings) {
  const std::span given(request.stop_token_ids());
  if (auto refusal = CheckCount("stop_token_ids", given.size(), kMaxStopIds, "ids")) return refusal;
  if (auto refusal = CheckTokenIds(model, "stop_token_ids", std::as_bytes(given))) return refusal;
  std::vector<int32_t>& ids = settings.stop_ids;
  ids.assign(given.begin(), given.end());
  // A grammar allows a stop token only at its end, which needs one.
  if (!request.ignore_eos() || request.has_grammar()) {
    ids.insert(ids.end(), model.stop_ids.begin(), model.stop_ids.end());
  }
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  if (request.min_tokens() > 0 && std::ssize(ids) == model.vocabulary_size) {
    return Refuse(Reason::kBadRequest, "min_tokens cannot be reached: every token is a stop token");
  }
  return std::nullopt;
}

std::optional<Refusal> ReadStopStrings(const Model& model, const v1::GenerateRequest& request,
                                       GenerateSettings& settings) {
  const auto& given = request.stop_strings();
  if (given.empty()) return std::nullopt;
  if (auto refusal = CheckTokenizer(model, "stop_strings")) return refusal;
  if (auto refusal = CheckCount("stop_strings", given.size(), kMaxStopStrings, "strings")) {
    return refusal;
  }
  for (const std::string& string : given) {
    if (string.empty()) return Refuse(Reason::kBadRequest, "one of stop_strings is empty");
    if (auto refusal =
            CheckCount("one of stop_strings", string.size(), kMaxStopStringBytes, "bytes")) {
      return refusal;
    }
  }
  settings.stop_strings = std::make_shared<StopStrings>(
      model.tokens, std::vector<std::string>(given.begin(), given.end()));
  return std::nullopt;
}

std::optional<Refusal> ReadBiases(const Model& model, const v1::GenerateRequest& request,
                                  GenerateSettings& settings) {
  if (auto refusal = CheckCount("logit_bias", request.logit_bias().size(), kMaxBiases, "ids")) {
    return refusal;
  }
  for (const auto& [id, bias] : request.logit_bias()) {
    if (id < 0 || id >= model.vocabulary_size) {
      return Refuse(Reason::kBadValue, "logit_bias has the token id ", id,
                    ", outside the vocabulary of 0 to ", model.vocabulary_size - 1);
    }
    if (!std::isfinite(bias) || std::abs(bias) > kMaxBias) {
      return Refuse(Reason::kBadRequest, "logit_bias of token ", id, " must be from ", -kMaxBias,
                    " to ", kMaxBias, ", not ", bias);
    }
    settings.biases.push_back({.id = id, .bias = bias});
  }
  std::ranges::sort(settings.biases, {}, &LogitBias::id);
  return std::nullopt;
}

std::optional<Refusal> ReadTopTokens(const Model& /*model*/, const v1::GenerateRequest& request,
                                     GenerateSettings& settings) {
  for (const auto& [field, count] : {std::pair("top_tokens", request.top_tokens()),
                                     std::pair("prompt_top_tokens", request.prompt_top_tokens())}) {
    if (count > kMaxTopTokens) {
      return Refuse(Reason::kTooLarge, field, " is ", count, ", more than ", kMaxTopTokens);
    }
  }
  // A retry could not be given them again.
  if (request.has_prompt_top_tokens() && !request.session().empty()) {
    return Refuse(Reason::kBadRequest,
                  "prompt_top_tokens is only for a call without a session: in one, append the "
                  "prompt with READOUT_LOG_PROBABILITIES");
  }
  settings.top_tokens = static_cast<int32_t>(request.top_tokens());
  return std::nullopt;
}

std::optional<Refusal> CheckGrammar(const Model& model, const v1::GenerateRequest& request,
                                    GenerateSettings& settings) {
  if (!request.has_grammar()) return std::nullopt;
  const v1::Grammar& grammar = request.grammar();
  if (auto refusal = CheckTokenizer(model, "grammar")) return refusal;
  if (grammar.kind_case() == v1::Grammar::KIND_NOT_SET ||
      (grammar.has_json_object() && !grammar.json_object())) {
    return Refuse(
        Reason::kBadRequest,
        "grammar needs a json_schema, regex, ebnf, structural_tag, json_object or choice");
  }
  if (grammar.has_choice() && grammar.choice().options().empty()) {
    return Refuse(Reason::kBadRequest, "the grammar's choice has no options");
  }
  if (settings.stop_ids.empty()) {
    return Refuse(Reason::kBadRequest, "a grammar needs stop_token_ids, since model '", model.name,
                  "' names no end-of-text token");
  }
  if (auto refusal =
          CheckCount("the grammar's after", grammar.after().size(), kMaxStopStringBytes, "bytes")) {
    return refusal;
  }
  return CheckCount("the grammar", grammar.ByteSizeLong(), kMaxGrammarBytes, "bytes");
}

// The request's own bytes are hashed, so that no control can be left out of the digest.
void TakeDigests(const Model& model, v1::GenerateRequest request, GenerateSettings& settings) {
  request.clear_model();
  request.clear_session();
  request.clear_open();
  request.clear_epoch();
  request.clear_request_id();
  request.clear_skip_tokens();
  request.DiscardUnknownFields();
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream string(&bytes);
    google::protobuf::io::CodedOutputStream stream(&string);
    stream.SetSerializationDeterministic(true);  // Or logit_bias would come in any order.
    std::ignore = request.SerializeToCodedStream(&stream);
  }
  settings.digest = ChecksumOf(bytes);

  Sampling sampling;
  if (Override(model, request.sampling(), sampling)) return;
  settings.format_1_digest =
      Format1Digest(Position{request.position()}, request.prompt_size(), settings.max_tokens,
                    sampling, request.sampling().seed(), request.stop_token_ids());
}

void AppendEbnfLiteral(std::string* ebnf, const std::string& text) {
  *ebnf += '"';
  for (const char letter : text) {
    if (letter == '"' || letter == '\\' || static_cast<uint8_t>(letter) < ' ') {
      absl::StrAppendFormat(ebnf, "\\u%04x", static_cast<int>(letter));
    } else {
      *ebnf += letter;
    }
  }
  *ebnf += '"';
}

}  // namespace

std::optional<Refusal> ReadGenerateSettings(const Limits& limits, const Model& model,
                                            const v1::GenerateRequest& request,
                                            GenerateSettings& settings) {
  if (auto refusal = ReadLengths(limits, request, settings)) return refusal;
  for (const auto read :
       {ReadSampling, ReadStopIds, ReadStopStrings, ReadBiases, ReadTopTokens, CheckGrammar}) {
    if (auto refusal = read(model, request, settings)) return refusal;
  }
  settings.prompt.assign(request.prompt().begin(), request.prompt().end());
  if (!request.session().empty()) TakeDigests(model, request, settings);
  return std::nullopt;
}

GrammarSource SourceOf(const v1::Grammar& grammar) {
  using Kind = GrammarSource::Kind;
  if (grammar.has_json_schema()) return {Kind::kJsonSchema, grammar.json_schema()};
  if (grammar.has_regex()) return {Kind::kRegex, grammar.regex()};
  if (grammar.has_ebnf()) return {Kind::kEbnf, grammar.ebnf()};
  if (grammar.has_structural_tag()) return {Kind::kStructuralTag, grammar.structural_tag()};
  if (grammar.has_choice()) {
    return {Kind::kEbnf,
            "root ::= " + absl::StrJoin(grammar.choice().options(), " | ", AppendEbnfLiteral)};
  }
  return {Kind::kJsonSchema, R"({"type": "object", "additionalProperties": true})"};
}

v1::Sampling DescribeSampling(const Sampling& sampling) {
  v1::Sampling message;
  for (const SamplingOption& option : kSamplingOptions) {
    v1::Sampling::GetReflection()->SetFloat(&message, FieldOf(option), sampling.*option.member);
  }
  message.set_top_k(sampling.top_k);
  return message;
}

}  // namespace rondo
