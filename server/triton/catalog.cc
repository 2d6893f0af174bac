#include "server/triton/catalog.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "server/rpc/validation.h"

namespace rondo::triton {
namespace {

struct Type {
  v1::DataType native;
  std::string_view name;
  inference::DataType in_config;
  int bytes;
};

constexpr Type kTypes[] = {{v1::DATA_TYPE_BF16, "BF16", inference::TYPE_BF16, 2},
                           {v1::DATA_TYPE_FP16, "FP16", inference::TYPE_FP16, 2},
                           {v1::DATA_TYPE_FP32, "FP32", inference::TYPE_FP32, 4},
                           {v1::DATA_TYPE_INT32, "INT32", inference::TYPE_INT32, 4}};
static_assert(std::size(kTypes) == v1::DataType_MAX);

const Type& TypeOf(v1::DataType dtype) { return *std::ranges::find(kTypes, dtype, &Type::native); }

constexpr int64_t kAnyRows = -1;

void AddToMetadata(const v1::TensorInfo& tensor, auto* list) {
  auto& entry = *list->Add();
  entry.set_name(tensor.name());
  entry.set_datatype(NameOf(tensor.dtype()));
  *entry.mutable_shape() = ShapeOf(tensor, kAnyRows);
}

void AddToConfig(const v1::TensorInfo& tensor, auto* list) {
  auto& entry = *list->Add();
  entry.set_name(tensor.name());
  entry.set_data_type(TypeOf(tensor.dtype()).in_config);
  *entry.mutable_dims() = ShapeOf(tensor, kAnyRows);
}

}  // namespace

std::optional<Refusal> Catalog::Find(std::string_view name, std::string_view version,
                                     const v1::ModelInfo*& model) const {
  int index = 0;
  if (auto refusal = ReadModel(config, name, index)) return refusal;
  model = &server.models(index);
  if (version.empty() || version == kModelVersion) return std::nullopt;
  return Refuse(Reason::kUnknownModel, "unknown model version ", Quote(version),
                ": the only one is ", kModelVersion);
}

std::string_view NameOf(v1::DataType dtype) { return TypeOf(dtype).name; }

int SizeOf(v1::DataType dtype) { return TypeOf(dtype).bytes; }

v1::DataType DataTypeNamed(std::string_view name) {
  const Type* found = std::ranges::find(kTypes, name, &Type::name);
  return found == std::end(kTypes) ? v1::DATA_TYPE_UNSPECIFIED : found->native;
}

google::protobuf::RepeatedField<int64_t> ShapeOf(const v1::TensorInfo& tensor, int64_t rows) {
  google::protobuf::RepeatedField<int64_t> shape;
  shape.Add(rows);
  shape.MergeFrom(tensor.shape());
  return shape;
}

inference::ModelMetadataResponse MetadataOf(const v1::ModelInfo& model) {
  inference::ModelMetadataResponse metadata;
  metadata.set_name(model.name());
  metadata.add_versions(kModelVersion);
  metadata.set_platform(absl::StrCat("rondo_", model.kind()));
  for (const v1::TensorInfo& input : model.inputs())
    AddToMetadata(input, metadata.mutable_inputs());
  AddToMetadata(DefaultOutputOf(model), metadata.mutable_outputs());
  return metadata;
}

inference::ModelConfig ConfigOf(const v1::ModelInfo& model, absl::Duration idle_timeout) {
  inference::ModelConfig config;
  config.set_name(model.name());
  config.set_platform(absl::StrCat("rondo_", model.kind()));
  for (const v1::TensorInfo& input : model.inputs()) AddToConfig(input, config.mutable_input());
  AddToConfig(DefaultOutputOf(model), config.mutable_output());
  config.mutable_sequence_batching()->set_max_sequence_idle_microseconds(
      absl::ToInt64Microseconds(idle_timeout));
  return config;
}

}  // namespace rondo::triton
