#include "server/config/config_file.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "google/protobuf/json/json.h"
#include "kernels/segment.h"
#include "rondo/v1/config.pb.h"
#include "server/base/refusal.h"
#include "server/base/small_file.h"
#include "server/config/key_reader.h"

namespace rondo {
namespace {

absl::StatusOr<v1::Config> ParseFile(const std::filesystem::path& path) {
  const absl::StatusOr<std::string> json = ReadSmallFile(path);
  if (!json.ok()) return json.status();
  v1::Config config;
  const absl::Status status = google::protobuf::json::JsonStringToMessage(*json, &config);
  if (status.ok()) return config;
  std::string message(status.message());
  absl::RemoveExtraAsciiWhitespace(&message);  // Protobuf pads its messages at random.
  return Invalid("is not JSON in the config's schema: ", message);
}

absl::StatusOr<CheckpointSource> ReadCheckpoint(ModelKind kind, const v1::CheckpointConfig& config,
                                                const std::filesystem::path& folder) {
  CheckpointSource source{
      .options = {.checkpoint = folder / config.checkpoint(),
                  .drafts = !config.has_drafts() || config.drafts(),
                  .same_bits = !config.has_same_bits() || config.same_bits(),
                  .prefix_cache = !config.has_prefix_cache() || config.prefix_cache(),
                  .speculation = !config.has_speculation() || config.speculation()}};
  KeyReader keys(config);
  keys.Require("checkpoint");
  if (config.has_dtype()) source.options.dtype = keys.ReadEnum("dtype", DType::kFp32);
  if (kind == ModelKind::kLayer) {
    int64_t index = 0;
    keys.Require("index");
    keys.ReadInteger("index", 0, kMaxConfigCount, index);
    keys.Forbid({"max_context_tokens", "prefix_cache", "speculation"}, "a layer");
    source.layer = static_cast<int>(index);
  } else {
    keys.Forbid({"index"}, "a whole language model");
    if (keys.Has("max_context_tokens")) {
      keys.ReadInteger("max_context_tokens", 1, kMaxConfigCount,
                       source.options.max_context_tokens.emplace());
    }
  }
  if (!keys.status().ok()) return Invalid(NameOf(kind), ".", keys.status().message());
  return source;
}

// Paths are relative to `folder`.
absl::StatusOr<ModelSource> ReadModelSource(const v1::ModelConfig& config,
                                            const std::filesystem::path& folder) {
  KeyReader keys(config);
  ModelSource source{.name = keys.ReadName("name")};
  ABSL_RETURN_IF_ERROR(keys.status());
  if (config.has_layer()) {
    ABSL_ASSIGN_OR_RETURN(source.from, ReadCheckpoint(ModelKind::kLayer, config.layer(), folder));
  } else if (config.has_language_model()) {
    ABSL_ASSIGN_OR_RETURN(
        source.from, ReadCheckpoint(ModelKind::kLanguageModel, config.language_model(), folder));
  } else if (config.has_operator_()) {
    absl::StatusOr<OperatorSource> op = ReadOperator(config.operator_(), folder);
    if (!op.ok()) return Invalid("operator.", op.status().message());
    source.from = *std::move(op);
  } else {
    return Invalid("operator, layer or language_model is missing");
  }
  return source;
}

void ReadSeconds(KeyReader& keys, std::string_view key, absl::Duration meaning_of_zero,
                 absl::Duration& value) {
  if (!keys.Has(key)) return;
  double seconds = 0;
  keys.ReadNumber(key, 0, 1e9, seconds);
  value = seconds == 0 ? meaning_of_zero : absl::Seconds(seconds);
}

absl::Status ReadLimits(const v1::LimitsConfig& given, Limits& limits) {
  constexpr int64_t kMinBytes = 4096;

  KeyReader keys(given);
  keys.ReadInteger("state_pool_bytes", 1, kMaxConfigBytes, limits.state_pool_bytes);
  keys.ReadInteger("prefill_slots", 1, 1 << 16, limits.prefill_slots);
  keys.ReadInteger("max_sessions", 1, kMaxConfigCount, limits.max_sessions);
  keys.ReadInteger("max_tombstones", 1, kMaxConfigCount, limits.max_tombstones);

  keys.ReadInteger("host_tier_bytes", 0, kMaxConfigBytes, limits.host_tier_bytes);
  keys.ReadInteger("disk_tier_bytes", 0, kMaxConfigBytes, limits.disk_tier_bytes);
  if (given.disk_tier_bytes() > 0) limits.folder_bytes = limits.disk_tier_bytes;
  keys.ReadInteger("disk_lanes", 1, 64, limits.disk_lanes);
  keys.ReadInteger("prefix_cache_host_bytes", 0, kMaxConfigBytes, limits.prefix_cache_host_bytes);

  // Protobuf cannot handle a message of 2 GiB.
  keys.ReadInteger("max_message_bytes", kMinBytes, kGiB, limits.max_message_bytes);
  limits.staging_bytes = std::max(limits.staging_bytes, 4 * limits.max_message_bytes);
  limits.transport_bytes = std::max(limits.transport_bytes, 8 * limits.max_message_bytes);
  keys.ReadInteger("staging_bytes", kMinBytes, kMaxConfigBytes, limits.staging_bytes);
  keys.ReadInteger("transfer_bytes", 1, kMaxConfigBytes, limits.transfer_bytes);
  keys.ReadInteger("reply_cache_bytes", 0, kMaxConfigBytes, limits.reply_cache_bytes);
  keys.ReadInteger("transport_bytes", std::max(64 * kMiB, 2 * limits.max_message_bytes),
                   kMaxConfigBytes, limits.transport_bytes);

  keys.ReadInteger("max_appends_per_message", 1, 1 << 16, limits.max_appends_per_message);
  keys.ReadInteger("max_queued_appends", 1, kMaxConfigCount, limits.max_queued_appends);
  keys.ReadInteger("max_queued_appends_per_session", 1, 4096,
                   limits.max_queued_appends_per_session);

  // All of a generation must fit the 4 MiB that gRPC clients accept in a message by default.
  keys.ReadInteger("max_generate_tokens", 1, 1 << 18, limits.max_generate_tokens);
  keys.ReadInteger("max_unsent_tokens", 1, 1 << 18, limits.max_unsent_tokens);

  keys.ReadInteger("lanes", 1, 16, limits.lanes);
  keys.ReadInteger("max_batch_sessions", 1, 1 << 15, limits.max_batch_sessions);
  keys.ReadInteger("max_batch_bytes", 1, 16 * kGiB, limits.max_batch_bytes);
  keys.ReadInteger("max_batch_tokens", kChunkTokens + kMaxDecodeTokens, 1 << 15,
                   limits.max_batch_tokens);
  keys.ReadInteger("prefill_slice_tokens", kChunkTokens, 1 << 20, limits.prefill_slice_tokens);
  if (limits.prefill_slice_tokens % kChunkTokens != 0) {
    keys.Fail("prefill_slice_tokens", "must be a multiple of ", kChunkTokens, ", not ",
              limits.prefill_slice_tokens);
  }

  if (keys.Has("idle_timeout_seconds")) {
    ReadSeconds(keys, "idle_timeout_seconds", absl::InfiniteDuration(),
                limits.idle_timeout.emplace());
  }
  ReadSeconds(keys, "save_interval_seconds", absl::InfiniteDuration(), limits.save_interval);
  ReadSeconds(keys, "shutdown_grace_seconds", absl::ZeroDuration(), limits.shutdown_grace);
  ReadSeconds(keys, "transfer_stall_seconds", absl::InfiniteDuration(), limits.transfer_stall);
  return keys.status();
}

}  // namespace

absl::StatusOr<ConfigFile> ParseConfigFile(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const v1::Config config, ParseFile(path));
  if (config.models().empty()) return Invalid("models must list at least one model");

  ConfigFile file;
  for (const v1::ModelConfig& entry : config.models()) {
    absl::StatusOr<ModelSource> model =
        std::ranges::count(file.models, entry.name(), &ModelSource::name) == 0
            ? ReadModelSource(entry, path.parent_path())
            : Invalid("name is a duplicate of an earlier model's");
    if (!model.ok()) return InModel(file.models.size(), entry.name(), model.status());
    file.models.push_back(*std::move(model));
  }

  const absl::Status status = ReadLimits(config.limits(), file.limits);
  if (!status.ok()) return Invalid("limits.", status.message());
  std::vector<const google::protobuf::FieldDescriptor*> given;
  v1::LimitsConfig::GetReflection()->ListFields(config.limits(), &given);
  for (const google::protobuf::FieldDescriptor* key : given) file.given_limits.emplace(key->name());
  return file;
}

absl::StatusOr<ModelSource> ParseCheckpointFlags(const CheckpointFlags& flags) {
  v1::ModelConfig entry;
  entry.set_name(flags.name.empty() ? DefaultModelName(flags.folder) : flags.name);
  KeyReader keys(entry);
  keys.ReadName("name");
  if (!keys.status().ok()) {
    return Invalid("the model's ", keys.status().message(), ": give one as --name");
  }

  v1::CheckpointConfig& checkpoint = *entry.mutable_language_model();
  checkpoint.set_checkpoint(flags.folder.string());
  if (!flags.dtype.empty()) checkpoint.set_dtype(flags.dtype);
  return ReadModelSource(entry, /*folder=*/{});
}

absl::Status InModel(size_t index, const std::string& name, const absl::Status& error) {
  return Invalid("models[", index, "] (", Quote(name), "): ", error.message());
}

}  // namespace rondo
