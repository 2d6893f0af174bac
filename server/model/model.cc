#include "server/model/model.h"

#include <span>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/model/fingerprint.h"

namespace rondo {
namespace {

std::string FingerprintOf(const Operator& op) {
  Fingerprint fingerprint;
  fingerprint.AddSpec(op.spec);
  for (const ParameterTensor& tensor : ParameterTensors(op.spec)) {
    fingerprint.AddTensor(tensor.name, DType::kFp32,
                          std::as_bytes(std::span(op.parameters.*tensor.values)));
  }
  return fingerprint.Digest();
}

}  // namespace

std::string_view NameOf(ModelKind kind) {
  constexpr std::string_view kNames[] = {"operator", "layer", "language_model"};
  return kNames[static_cast<int>(kind)];
}

std::string_view NameOf(std::optional<Family> family) { return family ? NameOf(*family) : "none"; }

Model::Model(std::string model_name, Operator model_op)
    : name(std::move(model_name)),
      kind(ModelKind::kOperator),
      family(model_op.spec.family),
      dtype(model_op.spec.dtype),
      inputs(InputTensors(model_op.spec)),
      output_shape(OutputShape(model_op.spec)),
      input_bytes(InputBytesPerToken(model_op.spec)),
      output_bytes(OutputBytesPerToken(model_op.spec)),
      fingerprint(FingerprintOf(model_op)) {
  program = std::move(model_op);
}

Model::Model(std::string model_name, std::shared_ptr<const Network> network,
             std::string network_fingerprint)
    : name(std::move(model_name)),
      kind(network->vocabulary ? ModelKind::kLanguageModel : ModelKind::kLayer),
      family(FamilyOf(network)),
      dtype(network->dtype),
      output_shape{network->output.count},
      input_bytes(InputBytesPerToken(network)),
      output_bytes(OutputSizeOf(network, Readout::kOutput).per_token),
      fingerprint(std::move(network_fingerprint)) {
  if (network->vocabulary) {
    vocabulary_size = static_cast<int>(network->vocabulary->head.rows());
    inputs.push_back({.name = "token_ids", .role = Role::kValue});
  } else {
    inputs.push_back({.name = "hidden", .role = Role::kValue, .shape = {network->input.count}});
  }
  program = std::move(network);
}

std::string DescribeShape(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace rondo
