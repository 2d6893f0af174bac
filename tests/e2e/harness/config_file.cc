#include "tests/e2e/harness/config_file.h"

#include <cstdint>
#include <span>

#include "google/protobuf/json/json.h"
#include "gtest/gtest.h"
#include "rondo/v1/config.pb.h"
#include "safetensors/safetensors.h"
#include "tests/e2e/harness/temporary_folder.h"

namespace rondo::test {
namespace {

void Describe(const OperatorSpec& spec, v1::OperatorConfig& fields) {
  fields.set_family(NameOf(spec.family));
  fields.set_dtype(NameOf(spec.dtype));
  if (!spec.drafts) fields.set_drafts(false);
  if (spec.family == Family::kDiagonal) return fields.set_width(spec.width);

  fields.set_key_heads(spec.key_heads);
  fields.set_value_heads(spec.value_heads);
  fields.set_key_dim(spec.key_dim);
  fields.set_value_dim(spec.value_dim);
  if (spec.q_scale != DefaultQueryScale(spec.family, spec.key_dim))
    fields.set_q_scale(spec.q_scale);
  if (spec.beta_scale != 1) fields.set_beta_scale(spec.beta_scale);
  if (HasBeta(spec.family)) fields.set_gate(NameOf(spec.gate));
  if (spec.angles > 0) fields.set_angles(spec.angles);
  if (spec.mimo_rank > 0) fields.set_mimo_rank(spec.mimo_rank);
  if (spec.gate == Gate::kBounded) fields.set_lower_bound(spec.lower_bound);
}

void AddOperator(const std::string& name, const Operator& op, const std::filesystem::path& folder,
                 v1::Config& file) {
  v1::ModelConfig& entry = *file.add_models();
  entry.set_name(name);
  Describe(op.spec, *entry.mutable_operator_());
  safetensors::Tensors parameters;
  for (const ParameterTensor& tensor : ParameterTensors(op.spec)) {
    parameters[std::string(tensor.name)] = {DType::kFp32, tensor.shape,
                                            std::as_bytes(std::span(op.parameters.*tensor.values))};
  }
  if (parameters.empty()) return;
  entry.mutable_operator_()->set_parameters(name + ".safetensors");
  EXPECT_EQ(safetensors::Write(folder / entry.operator_().parameters(), parameters),
            absl::OkStatus());
}

void AddCheckpoint(const std::string& name, const CheckpointModel& model, v1::Config& file) {
  v1::ModelConfig& entry = *file.add_models();
  entry.set_name(name);
  v1::CheckpointConfig& fields =
      model.index ? *entry.mutable_layer() : *entry.mutable_language_model();
  fields.set_checkpoint(model.folder.string());
  fields.set_same_bits(model.same_bits);
  if (model.index) fields.set_index(*model.index);
  if (model.dtype) fields.set_dtype(NameOf(*model.dtype));
  if (model.max_context_tokens) fields.set_max_context_tokens(*model.max_context_tokens);
  if (!model.prefix_cache) fields.set_prefix_cache(false);
  if (!model.speculation) fields.set_speculation(false);
}

void AddIncluded(const std::filesystem::path& path, v1::Config& file) {
  v1::Config included;
  ASSERT_EQ(google::protobuf::json::JsonStringToMessage(ReadFile(path), &included),
            absl::OkStatus());
  for (const v1::ModelConfig& model : included.models()) {
    v1::OperatorConfig& fields = *(*file.add_models() = model).mutable_operator_();
    if (fields.has_parameters())
      fields.set_parameters((path.parent_path() / fields.parameters()).string());
  }
}

void SetLimit(const std::string& key, double value, v1::LimitsConfig& limits) {
  const google::protobuf::FieldDescriptor* field =
      v1::LimitsConfig::descriptor()->FindFieldByName(key);
  ASSERT_NE(field, nullptr) << key;
  if (field->type() == google::protobuf::FieldDescriptor::TYPE_DOUBLE) {
    v1::LimitsConfig::GetReflection()->SetDouble(&limits, field, value);
  } else {
    v1::LimitsConfig::GetReflection()->SetInt64(&limits, field, static_cast<int64_t>(value));
  }
}

}  // namespace

std::filesystem::path WriteConfig(const Config& config, const std::filesystem::path& folder) {
  v1::Config file;
  for (const auto& [name, op] : config.models) AddOperator(name, op, folder, file);
  for (const auto& [name, model] : config.checkpoints) AddCheckpoint(name, model, file);
  for (const std::filesystem::path& include : config.includes) AddIncluded(include, file);

  std::map<std::string, double> limits = config.limits;
  limits.insert({{"state_pool_bytes", 64 << 20},
                 {"prefill_slots", 4},
                 {"staging_bytes", 64 << 20},
                 {"transfer_bytes", 32 << 20},
                 {"max_message_bytes", 16 << 20},
                 {"max_batch_bytes", 16 << 20},
                 {"host_tier_bytes", 0},
                 {"prefix_cache_host_bytes", 0}});
  for (const auto& [key, value] : limits) SetLimit(key, value, *file.mutable_limits());

  std::string json;
  EXPECT_EQ(google::protobuf::json::MessageToJsonString(file, &json,
                                                        {.preserve_proto_field_names = true}),
            absl::OkStatus());
  std::filesystem::path path = folder / "config.json";
  WriteFile(path, json);
  return path;
}

}  // namespace rondo::test
