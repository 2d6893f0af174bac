#include "server/rpc/validation.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/cpu/range_check.h"
#include "kernels/segment.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

constexpr size_t kMaxSessionIdBytes = 256;
constexpr size_t kMaxRequestIdBytes = 64;
constexpr int kMaxStopIds = 256;
constexpr uint32_t kMaxPageSize = 1000;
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

std::optional<Refusal> ReadRequestId(std::string_view given, std::string& id) {
  if (auto refusal = CheckId("request_id", given, kMaxRequestIdBytes)) return refusal;
  id = given;
  return std::nullopt;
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

std::optional<Refusal> CheckTensor(const Model& model, const InputTensor& input,
                                   const v1::Tensor& tensor) {
  const auto bad = [&](const auto&... problem) {
    return Refuse(Reason::kBadTensor, "tensor '", input.name, "' ", problem...);
  };
  const bool ids = model.kind == ModelKind::kLanguageModel;
  if (tensor.dtype() != InputTypeOf(model)) {
    return bad("has dtype ",
               v1::DataType_IsValid(tensor.dtype()) ? v1::DataType_Name(tensor.dtype()) : "unknown",
               ", but the model takes ", ids ? "int32" : NameOf(model.dtype));
  }
  const WireShape& shape = tensor.shape();
  if (shape.empty() || shape[0] < 0 ||
      !std::equal(shape.begin() + 1, shape.end(), input.shape.begin(), input.shape.end())) {
    return bad("has shape ", DescribeWireShape(shape), ", not [tokens", ids ? "" : ", ",
               absl::StrJoin(input.shape, ", "), "]");
  }
  // Divides, since the claimed token count could make a product overflow.
  const int64_t token_bytes = DenseBytesPerToken(model, input);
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
    if (auto refusal = CheckTensor(model, input, tensor)) return refusal;
    if (tensor.shape(0) != first.shape(0)) {
      return Refuse(Reason::kBadTensor, "tensor '", input.name, "' has ", tensor.shape(0),
                    " tokens, but '", first.name(), "' has ", first.shape(0));
    }
  }
  tokens = first.shape(0);
  return std::nullopt;
}

// Reads the fields that an append, a rewind and a generation have in common.
std::optional<Refusal> ReadHeader(const Config& config, std::string_view owner, const auto& request,
                                  uint64_t rewind, Append& append) {
  if (auto refusal =
          ReadSessionKey(config, owner, request.model(), request.session(), append.session)) {
    return refusal;
  }
  if (auto refusal = ReadRequestId(request.request_id(), append.request_id)) return refusal;
  if (!std::in_range<int64_t>(rewind)) {
    return Refuse(Reason::kBadRequest, "a rewind of ", rewind, " is not a count of tokens");
  }
  append.epoch = Epoch{request.epoch()};
  append.position = Position{request.position()};
  append.rewind = static_cast<int64_t>(rewind);
  return std::nullopt;
}

std::optional<Refusal> ReadOpen(const auto& request, Append& append) {
  if (request.open() && (request.position() != 0 || request.epoch() != 0)) {
    return Refuse(Reason::kBadRequest, "a request that opens must have position 0 and epoch 0");
  }
  append.open = request.open();
  return std::nullopt;
}

Refusal NotALanguageModel(const Model& model, std::string_view wish) {
  return Refuse(Reason::kBadRequest, "only a language_model can ", wish,
                ", and the kind of model '", model.name, "' is ", NameOf(model.kind));
}

// `ids` may be unaligned.
std::optional<Refusal> CheckTokenIds(const Model& model, std::string_view field,
                                     std::span<const std::byte> ids) {
  for (size_t index = 0; index < ids.size() / sizeof(int32_t); ++index) {
    int32_t id = 0;
    std::memcpy(&id, &ids[index * sizeof(id)], sizeof(id));
    if (id < 0 || id >= model.vocabulary_size) {
      return Refuse(Reason::kBadValue, field, " has the id ", id, " at index ", index,
                    ", but the ids of model '", model.name, "' are 0 to ",
                    model.vocabulary_size - 1);
    }
  }
  return std::nullopt;
}

std::optional<Refusal> CheckDraft(const Model& model, int64_t tokens) {
  if (!HasDrafts(model.program)) {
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

std::optional<Refusal> ReadSampling(const Model& model, const v1::Sampling& given,
                                    Sampling& sampling) {
  sampling.temperature = given.temperature();
  sampling.top_k = static_cast<int32_t>(std::min<int64_t>(given.top_k(), model.vocabulary_size));
  if (given.has_top_p()) sampling.top_p = given.top_p();
  if (!std::isfinite(sampling.temperature) || sampling.temperature < 0) {
    return Refuse(Reason::kBadRequest, "temperature must be finite and at least 0, not ",
                  sampling.temperature);
  }
  // A device may flush it to zero, and then divide by it.
  if (sampling.temperature < std::numeric_limits<float>::min()) sampling.temperature = 0;
  if (sampling.top_p > 0 && sampling.top_p <= 1) return std::nullopt;
  return Refuse(Reason::kBadRequest, "top_p must be above 0 and at most 1, not ", sampling.top_p);
}

std::optional<Refusal> ReadSettings(const Limits& limits, const Model& model,
                                    const v1::GenerateRequest& request,
                                    GenerateSettings& settings) {
  if (request.max_tokens() == 0)
    return Refuse(Reason::kBadRequest, "max_tokens must be at least 1");
  if (std::cmp_greater(request.max_tokens(), limits.max_generate_tokens)) {
    return Refuse(Reason::kTooLarge, "max_tokens is ", request.max_tokens(),
                  ", more than max_generate_tokens (", limits.max_generate_tokens, ")");
  }
  const auto& stop_ids = request.stop_token_ids();
  if (stop_ids.size() > kMaxStopIds) {
    return Refuse(Reason::kTooLarge, "stop_token_ids has ", stop_ids.size(), " ids, more than ",
                  kMaxStopIds);
  }
  if (auto refusal = CheckTokenIds(model, "stop_token_ids", std::as_bytes(std::span(stop_ids)))) {
    return refusal;
  }
  settings.max_tokens = static_cast<int64_t>(request.max_tokens());
  settings.stop_ids.assign(stop_ids.begin(), stop_ids.end());
  settings.seed = request.sampling().seed();
  return ReadSampling(model, request.sampling(), settings.sampling);
}

void CopyNext(absl::Cord::CharIterator& from, std::span<std::byte> to) {
  while (!to.empty()) {
    const std::string_view piece = absl::Cord::ChunkRemaining(from).substr(0, to.size());
    std::memcpy(to.data(), piece.data(), piece.size());
    absl::Cord::Advance(&from, piece.size());
    to = to.subspan(piece.size());
  }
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

std::optional<Refusal> CheckStagedSize(const Limits& limits, int64_t bytes) {
  if (bytes <= limits.staging_bytes) return std::nullopt;
  return Refuse(Reason::kTooLarge, "the message's inputs and outputs take ", bytes,
                " bytes, more than staging_bytes (", limits.staging_bytes, ")");
}

int64_t DenseBytesPerToken(const Model& model, const InputTensor& input) {
  if (model.kind == ModelKind::kLanguageModel) return model.input_bytes;
  return NumElements(input.shape) * SizeOf(model.dtype);
}

std::optional<Refusal> ReadModel(const Config& config, std::string_view name, int& model) {
  const auto found = std::ranges::find(config.models, name, &Model::name);
  if (found == config.models.end()) {
    constexpr size_t kMaxListBytes = 512;
    return Refuse(Reason::kUnknownModel, "unknown model ", Quote(name), ": this server has ",
                  JoinNames(config.models).substr(0, kMaxListBytes));
  }
  model = static_cast<int>(found - config.models.begin());
  return std::nullopt;
}

std::optional<Refusal> ReadReadout(const Model& model, v1::Readout wanted, Readout& readout) {
  if (!v1::Readout_IsValid(wanted)) {
    return Refuse(Reason::kBadRequest, "readout ", wanted, " is unknown to this server");
  }
  if (model.kind == ModelKind::kLanguageModel) {
    readout = FromWire(wanted);
  } else if (wanted != v1::READOUT_UNSPECIFIED) {
    return NotALanguageModel(model, "choose a readout");
  }
  return std::nullopt;
}

Refusal StagingFull(const Limits& limits) {
  return Refuse(Reason::kOverloaded, "the appends in progress fill staging_bytes (",
                limits.staging_bytes, ")");
}

std::optional<Refusal> ReadSessionKey(const Config& config, std::string_view owner,
                                      std::string_view model, std::string_view session,
                                      SessionKey& key) {
  int index = 0;
  if (auto refusal = ReadModel(config, model, index)) return refusal;
  if (auto refusal = CheckId("session", session, kMaxSessionIdBytes)) return refusal;
  key = {.model = index, .id = std::string(session), .owner = std::string(owner)};
  return std::nullopt;
}

std::optional<Refusal> ReadAppend(const Config& config, std::string_view owner,
                                  const v1::SessionAppend& request, bool on_device,
                                  Append& append) {
  if (auto refusal = ReadHeader(config, owner, request, request.rewind(), append)) return refusal;
  if (auto refusal = ReadOpen(request, append)) return refusal;
  append.draft = request.draft();
  const Model& model = config.models[append.session.model];
  if (auto refusal = ReadReadout(model, request.readout(), append.readout)) return refusal;
  if (on_device) append.tokens = request.shared_tokens();
  if (auto refusal = CountTokens(model, request, append.tokens)) return refusal;
  if (request.shared_tokens() > 0 && request.shared_tokens() != append.tokens) {
    return Refuse(Reason::kBadTensor, "shared_tokens is ", request.shared_tokens(),
                  ", but the inputs have ", append.tokens);
  }
  return append.draft ? CheckDraft(model, append.tokens) : std::nullopt;
}

std::optional<Refusal> ReadRewind(const Config& config, std::string_view owner,
                                  const v1::RewindRequest& request, Append& append) {
  return ReadHeader(config, owner, request, request.tokens(), append);
}

std::optional<Refusal> PackInputs(const Model& model, const v1::SessionAppend& request,
                                  int64_t tokens, std::byte* records) {
  if (tokens == 0) return std::nullopt;
  if (model.kind == ModelKind::kLanguageModel) {
    absl::Cord::CharIterator next = request.inputs(0).data().char_begin();
    const std::span ids(records, tokens * model.input_bytes);
    CopyNext(next, ids);
    return CheckTokenIds(model, "tensor 'token_ids'", ids);
  }
  for (const InputTensor& input : model.inputs) {
    absl::Cord::CharIterator next = FindTensor(request, input.name)->data().char_begin();
    const int64_t token_bytes = DenseBytesPerToken(model, input);
    // A token at a time, so that the check finds in the cache what the copy has just written.
    for (int64_t token = 0; token < tokens; ++token) {
      const std::span values(records + token * model.input_bytes + input.offset, token_bytes);
      CopyNext(next, values);
      if (const auto element = cpu::FindOutOfRange(model.dtype, values, input.min, input.max)) {
        return BadValue(input, token, *element, LoadElement(model.dtype, values.data(), *element));
      }
    }
  }
  return std::nullopt;
}

std::optional<Refusal> ReadGenerate(const Config& config, std::string_view owner,
                                    const v1::GenerateRequest& request, GenerateCall& call) {
  Append& prompt = call.prompt;
  if (auto refusal = ReadHeader(config, owner, request, /*rewind=*/0, prompt)) return refusal;
  if (auto refusal = ReadOpen(request, prompt)) return refusal;
  const Model& model = config.models[prompt.session.model];
  if (model.kind != ModelKind::kLanguageModel) return NotALanguageModel(model, "generate");
  if (auto refusal = ReadSettings(config.limits, model, request, call.settings)) return refusal;
  if (request.skip_tokens() > request.max_tokens()) {
    return Refuse(Reason::kBadRequest, "skip_tokens is more than max_tokens");
  }
  call.skip_tokens = static_cast<int64_t>(request.skip_tokens());

  const auto ids = std::as_bytes(std::span(request.prompt()));
  if (ids.empty() && request.position() == 0) {
    return Refuse(Reason::kBadRequest, "a generation at position 0 needs a prompt");
  }
  if (std::ssize(ids) > std::min(config.limits.max_message_bytes, config.limits.staging_bytes)) {
    return Refuse(Reason::kTooLarge, "the prompt takes ", ids.size(),
                  " bytes, more than max_message_bytes or staging_bytes");
  }
  prompt.tokens = request.prompt_size();
  prompt.readout = Readout::kNone;
  return CheckTokenIds(model, "prompt", ids);
}

std::optional<Refusal> ReadFork(const Config& config, std::string_view owner,
                                const v1::ForkSessionRequest& request, Fork& fork) {
  if (auto refusal =
          ReadSessionKey(config, owner, request.model(), request.session(), fork.parent)) {
    return refusal;
  }
  if (auto refusal = CheckId("child", request.child(), kMaxSessionIdBytes)) return refusal;
  fork.child_id = request.child();
  fork.epoch = Epoch{request.epoch()};
  fork.position = Position{request.position()};
  return ReadRequestId(request.request_id(), fork.request_id);
}

std::optional<Refusal> ReadListing(const Config& config, std::string_view owner,
                                   const v1::ListSessionsRequest& request, Listing& listing) {
  listing.owner = owner;
  listing.limit =
      request.page_size() == 0 ? kMaxPageSize : std::min(request.page_size(), kMaxPageSize);
  if (!request.model().empty()) {
    if (auto refusal = ReadModel(config, request.model(), listing.model.emplace())) return refusal;
  }
  if (request.page_token().empty()) return std::nullopt;
  const std::pair<std::string_view, std::string_view> last =
      absl::StrSplit(request.page_token(), absl::MaxSplits('\n', 1));
  if (ReadSessionKey(config, owner, last.first, last.second, listing.after.emplace())) {
    return Refuse(Reason::kBadRequest, "page_token is not one that this server gave");
  }
  return std::nullopt;
}

std::string PageTokenAfter(const Config& config, const SessionKey& last) {
  return absl::StrCat(config.models[last.model].name, "\n", last.id);  // No name has a line break.
}

std::optional<Refusal> ReadImportHeader(const Config& config, std::string_view owner,
                                        const v1::ImportSessionRequest::Header& header,
                                        Import& request) {
  if (auto refusal =
          ReadSessionKey(config, owner, header.model(), header.session(), request.session)) {
    return refusal;
  }
  return ReadRequestId(header.request_id(), request.request_id);
}

std::optional<Refusal> CheckStateValues(const Model& model, std::span<const std::byte> state) {
  for (const auto& [name, shape] : StateTensors(model.program)) {
    const auto values = state.first(NumElements(shape) * SizeOf(DType::kFp32));
    if (const auto element = cpu::FindOutOfRange(DType::kFp32, values, -kMaxFloat, kMaxFloat)) {
      return Refuse(Reason::kBadValue, "tensor '", name, "' has ",
                    LoadElement(DType::kFp32, values.data(), *element), " at element ", *element,
                    ", but its values must be finite");
    }
    state = state.subspan(values.size());
  }
  return std::nullopt;
}

}  // namespace rondo
