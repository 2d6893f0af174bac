#include "server/config/config.h"

#include <algorithm>
#include <functional>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "google/protobuf/json/json.h"
#include "kernels/round_up.h"
#include "kernels/segment.h"
#include "rondo/v1/config.pb.h"
#include "server/backend/backend.h"
#include "server/config/capacity.h"
#include "server/config/key_reader.h"
#include "server/config/operator_config.h"
#include "server/config/small_file.h"
#include "server/core/refusal.h"
#include "server/model/load.h"
#include "utf8_validity.h"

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

// Makes the models of one config.
struct ModelReader {
  absl::StatusOr<Model> Read(const v1::ModelConfig& config) const {
    KeyReader keys(config);
    const std::string name = keys.ReadName("name");
    if (!keys.status().ok()) return keys.status();
    if (config.has_layer()) return ReadNetwork(name, ModelKind::kLayer, config.layer());
    if (config.has_language_model()) {
      return ReadNetwork(name, ModelKind::kLanguageModel, config.language_model());
    }
    if (!config.has_operator_()) return Invalid("operator, layer or language_model is missing");
    absl::StatusOr<Operator> op = ReadOperator(config.operator_(), folder);
    if (!op.ok()) return Invalid("operator.", op.status().message());
    return Model(name, *std::move(op));
  }

  absl::StatusOr<Model> ReadNetwork(const std::string& name, ModelKind kind,
                                    const v1::CheckpointConfig& config) const {
    LoadOptions options{.checkpoint = folder / config.checkpoint(),
                        .drafts = !config.has_drafts() || config.drafts(),
                        .same_bits = config.same_bits(),
                        .on_progress = std::bind_front(on_progress, name)};
    KeyReader keys(config);
    keys.Require("checkpoint");
    if (config.has_dtype()) options.dtype = keys.ReadEnum("dtype", DType::kFp32);
    int64_t index = 0;
    if (kind == ModelKind::kLayer) {
      keys.Require("index");
      keys.ReadInteger("index", 0, kMaxConfigCount, index);
      keys.Forbid({"max_context_tokens"}, "a layer");
    } else {
      keys.Forbid({"index"}, "a whole language model");
      if (keys.Has("max_context_tokens")) {
        keys.ReadInteger("max_context_tokens", 1, kMaxConfigCount,
                         options.max_context_tokens.emplace());
      }
    }
    if (!keys.status().ok()) return Invalid(NameOf(kind), ".", keys.status().message());
    return kind == ModelKind::kLayer ? LoadLayer(name, static_cast<int>(index), options)
                                     : LoadLanguageModel(name, options);
  }

  std::filesystem::path folder;  // That paths are relative to.
  ReadProgress on_progress;
};

void ReadSeconds(KeyReader& keys, std::string_view key, absl::Duration meaning_of_zero,
                 absl::Duration& value) {
  if (!keys.Has(key)) return;
  double seconds = 0;
  keys.ReadNumber(key, 0, 1e9, seconds);
  value = seconds == 0 ? meaning_of_zero : absl::Seconds(seconds);
}

absl::Status ReadLimits(const v1::LimitsConfig& given, Config& config) {
  constexpr int64_t kMinBytes = 4096;

  Limits& limits = config.limits;
  KeyReader keys(given);
  keys.ReadInteger("state_pool_bytes", 1, kMaxConfigBytes, limits.state_pool_bytes);
  keys.ReadInteger("prefill_slots", 1, 1 << 16, limits.prefill_slots);
  keys.ReadInteger("max_sessions", 1, kMaxConfigCount, limits.max_sessions);
  keys.ReadInteger("max_tombstones", 1, kMaxConfigCount, limits.max_tombstones);

  keys.ReadInteger("host_tier_bytes", 0, kMaxConfigBytes, limits.host_tier_bytes);
  keys.ReadInteger("disk_tier_bytes", 0, kMaxConfigBytes, limits.disk_tier_bytes);
  keys.ReadInteger("disk_lanes", 1, 64, limits.disk_lanes);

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
  ReadSeconds(keys, "transfer_stall_seconds", absl::InfiniteDuration(), config.transfer_stall);
  return keys.status();
}

absl::StatusOr<Config> ReadConfig(const std::filesystem::path& path, const Platform& platform,
                                  const ReadProgress& on_progress) {
  const absl::StatusOr<v1::Config> file = ParseFile(path);
  if (!file.ok()) return file.status();
  if (file->models().empty()) return Invalid("models must list at least one model");

  const ModelReader reader{.folder = path.parent_path(), .on_progress = on_progress};
  std::vector<Model> models;
  for (const v1::ModelConfig& entry : file->models()) {
    absl::StatusOr<Model> model =
        std::ranges::find(models, entry.name(), &Model::name) == models.end()
            ? reader.Read(entry)
            : Invalid("name is a duplicate of an earlier model's");
    if (!model.ok()) {
      return Invalid("models[", models.size(), "] (", Quote(entry.name()),
                     "): ", model.status().message());
    }
    models.push_back(*std::move(model));
  }
  Config config = DefaultConfig(std::move(models), platform);
  for (const v1::ModelConfig& entry : file->models()) {
    if (entry.language_model().has_max_context_tokens()) config.fixed_contexts.insert(entry.name());
  }
  const absl::Status status = ReadLimits(file->limits(), config);
  if (!status.ok()) return Invalid("limits.", status.message());
  return config;
}

// A path is any bytes, but a name must be UTF-8. Bytes that are not are read as Latin-1.
std::string AsUtf8(const std::string& bytes) {
  if (utf8_range::IsStructurallyValid(bytes)) return bytes;
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xC0 | byte >> 6);
    text += static_cast<char>(byte < 0x80 ? byte : 0x80 | (byte & 0x3F));
  }
  return text;
}

}  // namespace

Config DefaultConfig(std::vector<Model> models, const Platform& platform) {
  Limits limits;
  if (platform.gpu) limits.host_tier_bytes = 2 * kGiB;  // A CPU's pool is host memory already.
  for (const Model& model : models) {
    limits.max_batch_bytes = std::max(limits.max_batch_bytes, StagedBytes(model, kChunkTokens));
    const StateLayout state(model.program);
    const int64_t one_export =
        RoundUp(state.CanonicalBytes(), kStagingAlignment) +
        (kMaxTailPages + PagesPerPart(state.page_bytes())) * state.page_bytes();
    limits.transfer_bytes = std::max(limits.transfer_bytes, 2 * one_export);
  }
  return {.models = std::move(models), .limits = limits, .platform = platform};
}

absl::StatusOr<Config> LoadConfig(const std::filesystem::path& path, const Platform& platform,
                                  const ReadProgress& on_progress) {
  absl::StatusOr<Config> config = ReadConfig(path, platform, on_progress);
  if (!config.ok()) return Invalid(path.string(), ": ", config.status().message());
  return config;
}

std::string DefaultModelName(const std::filesystem::path& folder) {
  // The added separator makes `x`, `x/` and `x/.` alike.
  std::error_code ignored;  // The loader reports a bad path.
  const std::filesystem::path full =
      (absolute(folder, ignored) / "").lexically_normal().parent_path();
  // The cache has models--ORG--REPO/snapshots/COMMIT.
  const std::string above = full.parent_path().parent_path().filename();
  std::string_view repository = above;
  if (full.parent_path().filename() == "snapshots" &&
      absl::ConsumePrefix(&repository, "models--")) {
    return AsUtf8(absl::StrReplaceAll(repository, {{"--", "/"}}));
  }
  return AsUtf8(full.filename());
}

absl::StatusOr<Config> ConfigForCheckpoint(const CheckpointFlags& flags, const Platform& platform,
                                           const ReadProgress& on_progress) {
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
  absl::StatusOr<Model> model = ModelReader{.on_progress = on_progress}.Read(entry);
  if (!model.ok()) return model.status();
  return DefaultConfig({*std::move(model)}, platform);
}

}  // namespace rondo
