// The native descriptions of models and data types, in the protocol's terms.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/time/time.h"
#include "inference/inference.pb.h"
#include "rondo/v1/rondo.pb.h"
#include "server/base/refusal.h"
#include "server/config/config.h"

namespace rondo::triton {

// Every model has this one version, which an empty name means too.
inline constexpr std::string_view kModelVersion = "1";

// Immutable, so any thread may use it.
struct Catalog {
  std::optional<Refusal> Find(std::string_view name, std::string_view version,
                              const v1::ModelInfo*& model) const;

  const Config& config;
  const v1::ListModelsResponse server;
};

// For example "BF16".
std::string_view NameOf(v1::DataType dtype);
int SizeOf(v1::DataType dtype);

// DATA_TYPE_UNSPECIFIED for a type that no model takes.
v1::DataType DataTypeNamed(std::string_view name);

google::protobuf::RepeatedField<int64_t> ShapeOf(const v1::TensorInfo& tensor, int64_t rows);

// The output that a request gets unless it names another. The model's metadata lists only this one,
// since clients such as perf_analyzer ask for every listed output, and an append gives one.
inline const v1::TensorInfo& DefaultOutputOf(const v1::ModelInfo& model) {
  return model.outputs(0);
}

inference::ModelMetadataResponse MetadataOf(const v1::ModelInfo& model);
inference::ModelConfig ConfigOf(const v1::ModelInfo& model, absl::Duration idle_timeout);

}  // namespace rondo::triton
