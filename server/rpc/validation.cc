#include "server/rpc/validation.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "kernels/cpu/range_check.h"
#include "kernels/segment.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

constexpr size_t kMaxSessionIdBytes = 256;
constexpr size_t kMaxRequestIdBytes = 64;
constexpr float kMaxFloat = std::numeric_limits<float>::max();

using WireShape = google::protobuf::RepeatedField<int64_t>;

std::string JoinNames(const auto& named) {
  return absl::StrJoin(named, ", ", [](std::string* out, const auto& one) { *out += one.name; });
}

// A shape can be as long as a message, and a status cannot.
std::string DescribeWireShape(const WireShape& shape) {
  constexpr int kMaxRank = 8;
  if (shape.size() > kMaxRank) return absl::StrCat("of rank ", shape.size());
  return DescribeShape({shape.begin(), shape.end()});
}

std::optional<Refusal> CheckId(std::string_view field, std::string_view id, size_t max_bytes) {
  if (!id.empty() && id.size() <= max_bytes) return std::nullopt;
  return Refuse(Reason::kBadRequest, field, " must have 1 to ", max_bytes, " bytes, not ",
                id.size());
}

const v1::Tensor* FindTensor(const v1::SessionAppend& request, std::string_view name) {
  const auto found = std::ranges::find(request.inputs(), name, &v1::Tensor::name);
  return found == request.inputs().end() ? nullptr : &*found;
}

std::optional<Refusal> CheckTensorNames(const Model& model, const v1::SessionAppend& request) {
  for (const v1::Tensor& tensor : request.inputs()) {
    if (std::ranges::find(model.inputs, tensor.name(), &InputTensor::name) == model.inputs.end()) {
      return Refuse(Reason::kBadTensor, "unknown tensor ", Quote(tensor.name()), ": model '",
                    model.name, "' takes ", JoinNames(model.inputs));
    }
    if (FindTensor(request, tensor.name()) != &tensor) {
      return Refuse(Reason::kBadTensor, "tensor '", tensor.name(), "' is repeated");
    }
  }
  for (const InputTensor& input : model.inputs) {
    if (FindTensor(request, input.name) == nullptr) {
      return Refuse(Reason::kBadTensor, "tensor '", input.name, "' is missing: model '", model.name,
                    "' takes ", JoinNames(model.inputs));
    }
  }
  return std::nullopt;
}

std::optional<Refusal> CheckTensor(const InputTensor& input, DType dtype,
                                   const v1::Tensor& tensor) {
  const auto bad = [&](const auto&... problem) {
    return Refuse(Reason::kBadTensor, "tensor '", input.name, "' ", problem...);
  };
  if (tensor.dtype() != ToWire(dtype)) {
    return bad("has dtype ",
               v1::DataType_IsValid(tensor.dtype()) ? v1::DataType_Name(tensor.dtype()) : "unknown",
               ", but the model takes ", NameOf(dtype));
  }
  const WireShape& shape = tensor.shape();
  if (shape.empty() || shape[0] < 0 ||
      !std::equal(shape.begin() + 1, shape.end(), input.shape.begin(), input.shape.end())) {
    return bad("has shape ", DescribeWireShape(shape), ", not [tokens, ",
               absl::StrJoin(input.shape, ", "), "]");
  }
  // Divides, since the claimed token count could make a product overflow.
  const int64_t token_bytes = NumElements(input.shape) * SizeOf(dtype);
  const auto bytes = static_cast<int64_t>(tensor.data().size());
  if (bytes % token_bytes != 0 || bytes / token_bytes != shape[0]) {
    return bad("has ", bytes, " bytes of data, but its shape ", DescribeWireShape(shape), " needs ",
               token_bytes, " bytes for each token");
  }
  return std::nullopt;
}

std::optional<Refusal> CountTokens(const Model& model, const v1::SessionAppend& request,
                                   int64_t& tokens) {
  if (request.inputs().empty()) return std::nullopt;
  if (auto refusal = CheckTensorNames(model, request)) return refusal;
  const v1::Tensor& first = *FindTensor(request, model.inputs.front().name);
  for (const InputTensor& input : model.inputs) {
    const v1::Tensor& tensor = *FindTensor(request, input.name);
    if (auto refusal = CheckTensor(input, model.op.spec.dtype, tensor)) return refusal;
    if (tensor.shape(0) != first.shape(0)) {
      return Refuse(Reason::kBadTensor, "tensor '", input.name, "' has ", tensor.shape(0),
                    " tokens, but '", first.name(), "' has ", first.shape(0));
    }
  }
  tokens = first.shape(0);
  return std::nullopt;
}

// Reads the fields that an append and a rewind have in common.
std::optional<Refusal> ReadHeader(const Config& config, const auto& request, uint64_t rewind,
                                  Append& append) {
  if (auto refusal = ReadSessionKey(config, request.model(), request.session(), append.session)) {
    return refusal;
  }
  if (auto refusal = CheckId("request_id", request.request_id(), kMaxRequestIdBytes)) {
    return refusal;
  }
  if (!std::in_range<int64_t>(rewind)) {
    return Refuse(Reason::kBadRequest, "a rewind of ", rewind, " is not a count of tokens");
  }
  append.epoch = Epoch{request.epoch()};
  append.position = Position{request.position()};
  append.request_id = request.request_id();
  append.rewind = static_cast<int64_t>(rewind);
  return std::nullopt;
}

std::optional<Refusal> CheckDraft(const Model& model, int64_t tokens) {
  if (!model.op.spec.drafts) {
    return Refuse(Reason::kBadRequest, "model '", model.name,
                  "' takes no drafts: its config sets drafts to false");
  }
  if (tokens == 0) return Refuse(Reason::kBadRequest, "a draft must have at least one token");
  if (tokens > kMaxDecodeTokens) {
    return Refuse(Reason::kTooLarge, "the draft has ", tokens,
                  " tokens, more than max_draft_tokens (", kMaxDecodeTokens, ")");
  }
  return std::nullopt;
}

Refusal BadValue(const InputTensor& input, int64_t token, int64_t element, float value) {
  const std::string rule = !std::isfinite(value) ? "finite"
                           : value > input.max   ? absl::StrCat("at most ", input.max)
                                                 : absl::StrCat("at least ", input.min);
  return Refuse(Reason::kBadValue, "tensor '", input.name, "' has ", value, " at token ", token,
                ", element ", element, ", but its values must be ", rule);
}

}  // namespace

std::optional<Refusal> CheckMessageSize(const Limits& limits, size_t bytes) {
  if (std::cmp_less_equal(bytes, limits.max_message_bytes)) return std::nullopt;
  return Refuse(Reason::kTooLarge, "the message has ", bytes,
                " bytes, more than max_message_bytes (", limits.max_message_bytes, ")");
}

std::optional<Refusal> ReadSessionKey(const Config& config, std::string_view model,
                                      std::string_view session, SessionKey& key) {
  const auto found = std::ranges::find(config.models, model, &Model::name);
  if (found == config.models.end()) {
    constexpr size_t kMaxListBytes = 512;
    return Refuse(Reason::kUnknownModel, "unknown model ", Quote(model), ": this server has ",
                  JoinNames(config.models).substr(0, kMaxListBytes));
  }
  if (auto refusal = CheckId("session", session, kMaxSessionIdBytes)) return refusal;
  key = {.model = static_cast<int>(found - config.models.begin()), .id = std::string(session)};
  return std::nullopt;
}

std::optional<Refusal> ReadAppend(const Config& config, const v1::SessionAppend& request,
                                  Append& append) {
  if (auto refusal = ReadHeader(config, request, request.rewind(), append)) return refusal;
  if (request.open() && (request.position() != 0 || request.epoch() != 0)) {
    return Refuse(Reason::kBadRequest, "an append that opens must have position 0 and epoch 0");
  }
  append.open = request.open();
  append.draft = request.draft();
  const Model& model = config.models[append.session.model];
  if (auto refusal = CountTokens(model, request, append.tokens)) return refusal;
  return append.draft ? CheckDraft(model, append.tokens) : std::nullopt;
}

std::optional<Refusal> ReadRewind(const Config& config, const v1::RewindRequest& request,
                                  Append& append) {
  return ReadHeader(config, request, request.tokens(), append);
}

std::optional<Refusal> PackInputs(const Model& model, const v1::SessionAppend& request,
                                  int64_t tokens, std::byte* records) {
  if (tokens == 0) return std::nullopt;
  const DType dtype = model.op.spec.dtype;
  for (const InputTensor& input : model.inputs) {
    const auto dense = std::as_bytes(std::span(FindTensor(request, input.name)->data()));
    const size_t token_bytes = dense.size() / tokens;
    // A token at a time, so that the copy finds in the cache what the check has just read.
    for (int64_t token = 0; token < tokens; ++token) {
      const auto values = dense.subspan(token * token_bytes, token_bytes);
      if (const auto element = cpu::FindOutOfRange(dtype, values, input.min, input.max)) {
        return BadValue(input, token, *element, LoadElement(dtype, values.data(), *element));
      }
      std::ranges::copy(values, records + token * model.input_bytes + input.offset);
    }
  }
  return std::nullopt;
}

std::optional<Refusal> ReadImportHeader(const Config& config,
                                        const v1::ImportSessionRequest::Header& header,
                                        Import& request) {
  if (auto refusal = ReadSessionKey(config, header.model(), header.session(), request.session)) {
    return refusal;
  }
  if (auto refusal = CheckId("request_id", header.request_id(), kMaxRequestIdBytes)) return refusal;
  request.request_id = header.request_id();
  return std::nullopt;
}

std::optional<Refusal> CheckStateValues(std::span<const std::byte> state) {
  const auto element = cpu::FindOutOfRange(DType::kFp32, state, -kMaxFloat, kMaxFloat);
  if (!element) return std::nullopt;
  return Refuse(Reason::kBadValue, "tensor 'state' has ",
                LoadElement(DType::kFp32, state.data(), *element), " at element ", *element,
                ", but its values must be finite");
}

}  // namespace rondo
