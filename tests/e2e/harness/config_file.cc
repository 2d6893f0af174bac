#include "tests/e2e/harness/config_file.h"

#include <cmath>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <span>

#include "gtest/gtest.h"
#include "safetensors/safetensors.h"
#include "tests/e2e/harness/temporary_folder.h"

namespace rondo::test {
namespace {

using nlohmann::json;

json Describe(const OperatorSpec& spec) {
  json fields = {{"family", NameOf(spec.family)}, {"dtype", NameOf(spec.dtype)}};
  if (!spec.drafts) fields["drafts"] = false;
  if (spec.family == Family::kDiagonal) {
    fields["width"] = spec.width;
    return fields;
  }
  fields["key_heads"] = spec.key_heads;
  fields["value_heads"] = spec.value_heads;
  fields["key_dim"] = spec.key_dim;
  fields["value_dim"] = spec.value_dim;
  if (spec.q_scale != DefaultQueryScale(spec.family, spec.key_dim))
    fields["q_scale"] = spec.q_scale;
  if (spec.beta_scale != 1) fields["beta_scale"] = spec.beta_scale;
  if (HasDeltaRule(spec.family)) {
    constexpr const char* kGateNames[] = {"log", "softplus", "bounded"};
    fields["gate"] = kGateNames[static_cast<int>(spec.gate)];
  }
  if (spec.gate == Gate::kBounded) fields["lower_bound"] = spec.lower_bound;
  return fields;
}

json WriteModel(const std::string& name, const Operator& op, const std::filesystem::path& folder) {
  json fields = Describe(op.spec);
  safetensors::Tensors parameters;
  for (const ParameterTensor& tensor : ParameterTensors(op.spec)) {
    parameters[std::string(tensor.name)] = {DType::kFp32, tensor.shape,
                                            std::as_bytes(std::span(op.parameters.*tensor.values))};
  }
  if (!parameters.empty()) {
    const std::string file = name + ".safetensors";
    EXPECT_EQ(safetensors::Write(folder / file, parameters), absl::OkStatus());
    fields["parameters"] = file;
  }
  return {{"name", name}, {"operator", fields}};
}

}  // namespace

std::filesystem::path WriteConfig(const Config& config, const std::filesystem::path& folder) {
  json models = json::array();
  for (const auto& [name, op] : config.models) models.push_back(WriteModel(name, op, folder));
  for (const auto& [name, model] : config.checkpoints) {
    json fields = {{"checkpoint", model.folder}, {"same_bits", model.same_bits}};
    if (model.index) fields["index"] = *model.index;
    if (model.dtype) fields["dtype"] = NameOf(*model.dtype);
    if (model.max_context_tokens) fields["max_context_tokens"] = *model.max_context_tokens;
    models.push_back({{"name", name}, {model.index ? "layer" : "language_model", fields}});
  }
  for (const std::filesystem::path& include : config.includes) {
    json included = json::parse(ReadFile(include));
    for (json& model : included.at("models")) {
      if (json& fields = model.at("operator"); fields.contains("parameters")) {
        fields["parameters"] = include.parent_path() / fields["parameters"].get<std::string>();
      }
      models.push_back(model);
    }
  }

  json limits = {{"state_pool_bytes", 64 << 20},  {"prefill_slots", 4},
                 {"staging_bytes", 64 << 20},     {"transfer_bytes", 32 << 20},
                 {"max_message_bytes", 16 << 20}, {"max_batch_bytes", 16 << 20},
                 {"host_tier_bytes", 0}};
  for (const auto& [key, value] : config.limits) {
    limits[key] = value == std::trunc(value) ? json(static_cast<int64_t>(value)) : json(value);
  }

  std::filesystem::path path = folder / "config.json";
  WriteFile(path, json{{"models", models}, {"limits", limits}}.dump(2));
  return path;
}

}  // namespace rondo::test
