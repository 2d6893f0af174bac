#include "client/model.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/reason.h"

namespace rondo::client {
namespace {

std::string ListNames(const auto& named) {
  return absl::StrJoin(named, ", ", [](std::string* out, const auto& item) { *out += item.name; });
}

absl::Status BadTensor(const auto&... pieces) {
  return Failure(absl::StatusCode::kInvalidArgument, Reason::kBadTensor, absl::StrCat(pieces...));
}

absl::Status CheckInput(const TensorInfo& expected, int64_t tokens, const TensorView& input) {
  std::vector<int64_t> shape = expected.shape;
  shape.insert(shape.begin(), tokens);
  if (input.dtype != expected.dtype || input.shape != shape) {
    return BadTensor("input '", input.name, "' has dtype and shape ",
                     DescribeType(input.dtype, input.shape), ", not ",
                     DescribeType(expected.dtype, shape));
  }
  int64_t bytes = 0;
  if (__builtin_mul_overflow(tokens, expected.bytes(), &bytes) || bytes != std::ssize(input.data)) {
    return BadTensor("input '", input.name, "' has ", input.data.size(),
                     " bytes, which do not make a ", DescribeType(input.dtype, input.shape));
  }
  return absl::OkStatus();
}

}  // namespace

int64_t TensorInfo::bytes() const {
  return std::accumulate(shape.begin(), shape.end(), SizeOf(dtype), std::multiplies<>());
}

absl::StatusOr<ModelInfo> FindModel(const ServerInfo& server, std::string_view name) {
  if (name.empty()) {
    if (server.models.size() == 1) return server.models.front();
    return Failure(absl::StatusCode::kInvalidArgument, Reason::kBadRequest,
                   absl::StrCat("name one of the server's models: ", ListNames(server.models)));
  }
  const auto model = std::ranges::find(server.models, name, &ModelInfo::name);
  if (model != server.models.end()) return *model;
  return Failure(
      absl::StatusCode::kNotFound, Reason::kUnknownModel,
      absl::StrCat("unknown model '", name, "'; the server has ", ListNames(server.models)));
}

std::span<const TensorInfo> OutputsOf(const ModelInfo& model, Readout readout) {
  if (!model.is_language_model()) return model.outputs;
  const auto number = static_cast<size_t>(readout);
  if (number == 0 || number > model.outputs.size()) return {};
  return {&model.outputs[number - 1], 1};
}

int64_t FirstMessageTokens(const ModelInfo& model, int64_t tokens) {
  // A CPU can need minutes for max_append_tokens of a prompt. Shorter messages show progress, can
  // be stopped, and keep what is done.
  constexpr int64_t kCpuMessageTokens = 512;
  // A few tokens on their own would take the decode kernel, and so get other bits.
  constexpr int64_t kShortestRest = 64;
  const int64_t longest = std::max<int64_t>(model.max_append_tokens, 1);
  const bool is_slow = model.on_cpu && model.is_language_model();
  if (is_slow && (tokens > longest || tokens >= kCpuMessageTokens + kShortestRest)) {
    return std::min(longest, kCpuMessageTokens);
  }
  return std::min(longest, tokens);
}

double EffortOf(const ModelInfo& model, int64_t tokens) {
  constexpr double kCpuTokensPerTimeout = 128;
  return model.on_cpu && model.kind != "operator" ? tokens / kCpuTokensPerTimeout : 0;
}

absl::Status CheckInputs(const ModelInfo& model, std::span<const TensorView> inputs) {
  if (inputs.empty()) return absl::OkStatus();
  if (model.is_language_model()) {
    return BadTensor("model '", model.name, "' takes token ids, and got ", ListNames(inputs));
  }
  for (const TensorInfo& expected : model.inputs) {
    const auto input = std::ranges::find(inputs, expected.name, &TensorView::name);
    if (input == inputs.end()) {
      return BadTensor("input '", expected.name, "' is missing: model '", model.name, "' takes ",
                       ListNames(model.inputs), ", and got ", ListNames(inputs));
    }
    ABSL_RETURN_IF_ERROR(CheckInput(expected, CountTokens(inputs), *input));
  }
  if (inputs.size() != model.inputs.size()) {
    return BadTensor("too many inputs: model '", model.name, "' takes ", ListNames(model.inputs),
                     ", and got ", ListNames(inputs));
  }
  return absl::OkStatus();
}

absl::Status CheckTokenIds(const ModelInfo& model, std::span<const int32_t> token_ids) {
  if (!model.is_language_model()) {
    return Failure(absl::StatusCode::kInvalidArgument, Reason::kBadRequest,
                   absl::StrCat("model '", model.name, "' is not a language model: it takes ",
                                ListNames(model.inputs)));
  }
  const auto bad = std::ranges::find_if(
      token_ids, [&](int32_t id) { return id < 0 || id >= model.vocabulary_size; });
  if (bad == token_ids.end()) return absl::OkStatus();
  return Failure(absl::StatusCode::kInvalidArgument, Reason::kBadValue,
                 absl::StrCat("token id ", *bad, " at index ", bad - token_ids.begin(),
                              " is outside the vocabulary of 0 to ", model.vocabulary_size - 1));
}

absl::Status CheckContext(const ModelInfo& model, int64_t tokens) {
  if (model.max_context_tokens == 0 || tokens <= model.max_context_tokens) return absl::OkStatus();
  return Failure(
      absl::StatusCode::kOutOfRange, Reason::kContextFull,
      absl::StrCat("the session would have ", tokens, " tokens, but max_context_tokens is ",
                   model.max_context_tokens, " for model '", model.name, "'"));
}

}  // namespace rondo::client
