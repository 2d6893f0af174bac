#include "server/rpc/tensors.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <string>

#include "absl/strings/str_join.h"
#include "kernels/cpu/range_check.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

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

}  // namespace

const v1::Tensor* FindTensor(const v1::SessionAppend& request, std::string_view name) {
  const auto found = std::ranges::find(request.inputs(), name, &v1::Tensor::name);
  return found == request.inputs().end() ? nullptr : &*found;
}

int64_t DenseBytesPerToken(const Model& model, const InputTensor& input) {
  if (model.kind == ModelKind::kLanguageModel) return model.input_bytes;
  return NumElements(input.shape) * SizeOf(model.dtype);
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

std::optional<Refusal> CheckStateValues(const Model& model, std::span<const std::byte> state) {
  for (const auto& [name, shape, in_ring] : StateLayout(model.program).Tensors()) {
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

std::optional<Refusal> CheckPageValues(const Model& model, int64_t first, int64_t page_bytes,
                                       std::span<const std::byte> pages) {
  const auto element = cpu::FindOutOfRange(model.dtype, pages, -kMaxFloat, kMaxFloat);
  if (!element) return std::nullopt;
  return Refuse(Reason::kBadValue, "tensor 'pages' has ",
                LoadElement(model.dtype, pages.data(), *element), " in page ",
                first + *element * SizeOf(model.dtype) / page_bytes,
                ", but its values must be finite");
}

}  // namespace rondo
