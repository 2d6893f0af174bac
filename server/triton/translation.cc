#include "server/triton/translation.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/operator.h"
#include "server/base/random_id.h"
#include "server/triton/catalog.h"

namespace rondo::triton {
namespace {

using inference::InferParameter;
using Request = inference::ModelInferRequest;
using Input = Request::InferInputTensor;
using Parameters = google::protobuf::Map<std::string, InferParameter>;

constexpr std::string_view kPosition = "rondo_position";
constexpr std::string_view kEpoch = "rondo_epoch";
constexpr std::string_view kRequestId = "rondo_request_id";

// Reads parameters by name and type, and keeps the first problem.
class ParameterReader {
 public:
  explicit ParameterReader(const Parameters& parameters) : parameters_(parameters) {}

  bool Flag(std::string_view name) {
    const InferParameter* value = Find(name);
    if (value != nullptr && !value->has_bool_param()) Expected(name, "a boolean");
    return value != nullptr && value->bool_param();
  }

  std::optional<uint64_t> Count(std::string_view name) {
    const InferParameter* value = Find(name);
    if (value == nullptr) return std::nullopt;
    if (value->has_uint64_param()) return value->uint64_param();
    if (!value->has_int64_param() || value->int64_param() < 0) {
      Expected(name, "an integer of at least 0");
    }
    return value->int64_param();
  }

  std::optional<std::string_view> Text(std::string_view name) {
    const InferParameter* value = Find(name);
    if (value == nullptr) return std::nullopt;
    if (!value->has_string_param()) Expected(name, "a string");
    return value->string_param();
  }

  // An integer stands for its digits. Empty if there is no id, for which clients also send 0.
  std::string Id(std::string_view name) {
    const InferParameter* value = Find(name);
    if (value == nullptr) return {};
    if (value->has_string_param()) return value->string_param();
    if (!value->has_int64_param() && !value->has_uint64_param()) {
      Expected(name, "an integer or a string");
    }
    // The C++ client's ids are unsigned, but it sends them as int64.
    const uint64_t id = value->has_int64_param() ? value->int64_param() : value->uint64_param();
    return id == 0 ? "" : absl::StrCat(id);
  }

  const std::optional<Refusal>& problem() const { return problem_; }

 private:
  const InferParameter* Find(std::string_view name) const {
    const auto found = parameters_.find(name);
    return found == parameters_.end() ? nullptr : &found->second;
  }

  void Expected(std::string_view name, std::string_view type) {
    if (!problem_) problem_ = Refuse(Reason::kBadRequest, "parameter ", name, " must be ", type);
  }

  const Parameters& parameters_;
  std::optional<Refusal> problem_;
};

// Random, since a session remembers its opening request across restarts and replicas.
std::string NewRequestId() { return RandomId() + RandomId(); }

// Clients add parameters of their own, but a misspelling of ours must not cost a promise unnoticed.
std::optional<Refusal> CheckOurNames(const Parameters& parameters) {
  for (const auto& [name, value] : parameters) {
    if (name.starts_with("rondo_") && name != kPosition && name != kEpoch && name != kRequestId) {
      return Refuse(Reason::kBadRequest, "unknown parameter ", Quote(name), ": Rondo's own are ",
                    kPosition, ", ", kEpoch, " and ", kRequestId);
    }
  }
  return std::nullopt;
}

std::optional<Refusal> ReadParameters(const Parameters& parameters, v1::SessionAppend& append,
                                      Translation& translation) {
  if (auto refusal = CheckOurNames(parameters)) return refusal;
  ParameterReader reader(parameters);
  append.set_session(reader.Id("sequence_id"));
  append.set_open(reader.Flag("sequence_start"));
  translation.end = reader.Flag("sequence_end");
  const std::optional<uint64_t> position = reader.Count(kPosition);
  const std::optional<uint64_t> epoch = reader.Count(kEpoch);
  const std::optional<std::string_view> request_id = reader.Text(kRequestId);
  if (reader.problem()) return reader.problem();

  if (append.session().empty()) {
    return Refuse(Reason::kBadRequest,
                  "every request needs a sequence_id that is neither 0 nor empty");
  }
  translation.implicit_position = !position && !epoch && !request_id;
  if (!translation.implicit_position && !(request_id && (append.open() || (position && epoch)))) {
    return Refuse(Reason::kBadRequest, "the parameters ", kPosition, ", ", kEpoch, " and ",
                  kRequestId, " go together, though a start may leave out the first two");
  }
  append.set_position(position.value_or(0));
  append.set_epoch(epoch.value_or(0));
  append.set_request_id(request_id ? std::string(*request_id) : NewRequestId());
  return std::nullopt;
}

// Where in shared memory a tensor is. The region is empty if it is on the wire.
struct Placement {
  std::string_view region;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

std::optional<Refusal> ReadPlacement(const Parameters& parameters, Placement& placement) {
  ParameterReader reader(parameters);
  placement = {.region = reader.Text("shared_memory_region").value_or(""),
               .offset = reader.Count("shared_memory_offset").value_or(0),
               .bytes = reader.Count("shared_memory_byte_size").value_or(0)};
  return reader.problem();
}

void Share(std::string_view name, const Placement& placement, v1::SharedTensor& tensor) {
  tensor.set_name(name);
  tensor.set_region(placement.region);
  tensor.set_offset(placement.offset);
}

uint64_t BytesOf(const v1::TensorInfo& info, int64_t rows) {
  return rows * NumElements({info.shape().begin(), info.shape().end()}) * SizeOf(info.dtype());
}

// A native tensor in shared memory has no type, shape or size, so these are for us to check.
std::optional<Refusal> CheckSharedInput(const v1::ModelInfo& model, const Input& input,
                                        int64_t tokens, uint64_t bytes) {
  const auto info = std::ranges::find(model.inputs(), input.name(), &v1::TensorInfo::name);
  if (info == model.inputs().end()) return std::nullopt;  // The native validation says so.
  if (input.datatype() == NameOf(info->dtype()) &&
      std::ranges::equal(input.shape(), ShapeOf(*info, tokens)) &&
      bytes == BytesOf(*info, tokens)) {
    return std::nullopt;
  }
  return Refuse(Reason::kBadTensor, "tensor '", info->name(), "' must be ", NameOf(info->dtype()),
                " [", absl::StrJoin(ShapeOf(*info, tokens), ", "),
                "], with a shared_memory_byte_size of ", BytesOf(*info, tokens));
}

template <typename Element>
std::string_view BytesIn(const google::protobuf::RepeatedField<Element>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Element)};
}

// Leaves the data empty unless the input has typed contents.
std::optional<Refusal> ReadTensor(const Input& input, v1::Tensor& tensor) {
  const auto bad = [&](const auto&... problem) {
    return Refuse(Reason::kBadTensor, "tensor ", Quote(input.name()), " has the datatype ",
                  Quote(input.datatype()), problem...);
  };
  tensor.set_name(input.name());
  tensor.set_dtype(DataTypeNamed(input.datatype()));
  *tensor.mutable_shape() = input.shape();
  switch (tensor.dtype()) {
    case v1::DATA_TYPE_UNSPECIFIED:
      return bad(", which no model takes");
    case v1::DATA_TYPE_FP32:
      tensor.set_data(BytesIn(input.contents().fp32_contents()));
      break;
    case v1::DATA_TYPE_INT32:
      tensor.set_data(BytesIn(input.contents().int_contents()));
      break;
    default:
      if (input.contents().ByteSizeLong() > 0) return bad(", which needs raw_input_contents");
  }
  return std::nullopt;
}

std::optional<Refusal> ReadInputs(const v1::ModelInfo& model, Request& request, int64_t tokens,
                                  v1::AppendRequest& native) {
  int raw = 0;
  for (const Input& input : request.inputs()) {
    Placement placement;
    if (auto refusal = ReadPlacement(input.parameters(), placement)) return refusal;
    if (!placement.region.empty() && tokens > 0) {
      if (auto refusal = CheckSharedInput(model, input, tokens, placement.bytes)) return refusal;
      Share(input.name(), placement, *native.add_shared_inputs());
      continue;
    }
    v1::Tensor& tensor = *native.mutable_appends(0)->add_inputs();
    if (auto refusal = ReadTensor(input, tensor)) return refusal;
    if (placement.region.empty() && tensor.data().empty() &&
        raw < request.raw_input_contents_size()) {
      tensor.set_data(absl::Cord(std::move(*request.mutable_raw_input_contents(raw++))));
    }
  }
  if (raw == request.raw_input_contents_size()) return std::nullopt;
  return Refuse(Reason::kBadTensor, "raw_input_contents has ", request.raw_input_contents_size(),
                " entries, but ", raw, " inputs need one");
}

std::optional<Refusal> ChooseOutput(const v1::ModelInfo& model, const Request& request,
                                    const v1::TensorInfo*& chosen) {
  chosen = &DefaultOutputOf(model);
  if (request.outputs().empty()) return std::nullopt;
  const auto bad = [&](const auto&... problem) {
    const auto name = [](std::string* out, const v1::TensorInfo& info) { *out += info.name(); };
    return Refuse(Reason::kBadTensor, problem..., ": model '", model.name(), "' gives ",
                  absl::StrJoin(model.outputs(), " or ", name));
  };
  if (request.outputs_size() > 1) return bad(request.outputs_size(), " outputs are requested");
  const std::string& name = request.outputs(0).name();
  const auto found = std::ranges::find(model.outputs(), name, &v1::TensorInfo::name);
  if (found == model.outputs().end()) return bad("unknown output ", Quote(name));
  chosen = &*found;
  return std::nullopt;
}

// A readout is named after its output. The `output` of an operator or a layer has none.
v1::Readout ReadoutOf(const v1::TensorInfo& output) {
  const std::string name = absl::StrCat("READOUT_", absl::AsciiStrToUpper(output.name()));
  v1::Readout readout{};
  return v1::Readout_Parse(name, &readout) ? readout : v1::READOUT_UNSPECIFIED;
}

std::optional<Refusal> ReadOutput(const v1::ModelInfo& model, const Request& request,
                                  int64_t tokens, Translation& translation) {
  const v1::TensorInfo* info = nullptr;
  if (auto refusal = ChooseOutput(model, request, info)) return refusal;
  const v1::Readout readout = ReadoutOf(*info);
  const int64_t rows = readout == v1::READOUT_LOGITS ? std::min<int64_t>(tokens, 1) : tokens;
  translation.request.mutable_appends(0)->set_readout(readout);
  translation.output.set_name(info->name());
  translation.output.set_datatype(NameOf(info->dtype()));
  *translation.output.mutable_shape() = ShapeOf(*info, rows);
  if (request.outputs().empty()) return std::nullopt;

  const Parameters& parameters = request.outputs(0).parameters();
  if (parameters.contains("classification")) {
    return Refuse(Reason::kBadRequest, "this server does not have the classification extension");
  }
  Placement placement;
  if (auto refusal = ReadPlacement(parameters, placement)) return refusal;
  if (placement.region.empty() || tokens == 0) return std::nullopt;
  if (placement.bytes < BytesOf(*info, rows)) {
    return Refuse(Reason::kBadTensor, "output '", info->name(), "' takes ", BytesOf(*info, rows),
                  " bytes, but its shared_memory_byte_size is ", placement.bytes);
  }
  Share(info->name(), placement, *translation.request.mutable_shared_output());
  *translation.output.mutable_parameters() = parameters;
  return std::nullopt;
}

// What the first input claims. The request is refused later unless all the data agree.
std::optional<Refusal> CountTokens(const Request& request, int64_t& tokens) {
  if (request.inputs().empty() || request.inputs(0).shape().empty()) return std::nullopt;
  tokens = request.inputs(0).shape(0);
  if (tokens >= 0 && std::in_range<int32_t>(tokens)) return std::nullopt;
  return Refuse(Reason::kBadTensor, "tensor ", Quote(request.inputs(0).name()), " cannot have ",
                tokens, " tokens");
}

}  // namespace

std::optional<Refusal> Translate(const v1::ModelInfo& model, Request& request,
                                 Translation& translation) {
  v1::AppendRequest& native = translation.request;
  v1::SessionAppend& append = *native.add_appends();
  append.set_model(model.name());
  int64_t tokens = 0;
  if (auto refusal = ReadParameters(request.parameters(), append, translation)) return refusal;
  if (auto refusal = CountTokens(request, tokens)) return refusal;
  if (auto refusal = ReadInputs(model, request, tokens, native)) return refusal;
  if (auto refusal = ReadOutput(model, request, tokens, translation)) return refusal;
  if (!native.shared_inputs().empty() || native.has_shared_output()) {
    append.set_shared_tokens(static_cast<uint32_t>(tokens));
  }
  return std::nullopt;
}

void WritePosition(const Answer& answer, inference::ModelInferResponse& response) {
  if (answer.epoch == Epoch{}) return;
  Parameters& parameters = *response.mutable_parameters();
  parameters[kPosition].set_int64_param(static_cast<int64_t>(answer.position));
  parameters[kEpoch].set_int64_param(static_cast<int64_t>(answer.epoch));
}

void WriteCommit(const Translation& translation, const v1::AppendResult& result,
                 inference::ModelInferResponse& response) {
  if (result.replayed()) (*response.mutable_parameters())["rondo_replayed"].set_bool_param(true);
  auto& output = *response.add_outputs() = translation.output;
  std::string& data = *response.add_raw_output_contents();
  if (result.outputs().empty()) return;
  // Even one that was meant for shared memory comes this way if its region has failed.
  output.clear_parameters();
  absl::CopyCordToString(result.outputs(0).data(), &data);
}

}  // namespace rondo::triton
