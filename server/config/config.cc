#include "server/config/config.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/json/json.h"
#include "kernels/round_up.h"
#include "kernels/segment.h"
#include "rondo/v1/config.pb.h"
#include "server/backend/backend.h"
#include "server/config/key_reader.h"
#include "server/config/operator_config.h"
#include "server/core/refusal.h"

namespace rondo {
namespace {

template <typename... Pieces>
absl::Status Invalid(const Pieces&... message) {
  return absl::InvalidArgumentError(absl::StrCat(message...));
}

absl::StatusOr<v1::Config> ParseFile(const std::filesystem::path& path) {
  std::string json(kMiB, '\0');
  std::ifstream file(path, std::ios::binary);
  json.resize(file.read(json.data(), kMiB).gcount());
  if (file.good()) return Invalid("is larger than 1 MiB, so it is not a config");
  if (!file.eof()) return Invalid("cannot be read: ", std::generic_category().message(errno));

  v1::Config config;
  const absl::Status status = google::protobuf::json::JsonStringToMessage(json, &config);
  if (status.ok()) return config;
  std::string message(status.message());
  absl::RemoveExtraAsciiWhitespace(&message);  // Protobuf pads its messages at random.
  return Invalid("is not JSON in the config's schema: ", message);
}

absl::StatusOr<Model> ReadModel(const v1::ModelConfig& config, const std::vector<Model>& earlier,
                                const std::filesystem::path& folder) {
  constexpr size_t kMaxNameBytes = 128;
  const std::string& name = config.name();
  if (name.empty() || name.size() > kMaxNameBytes ||
      std::ranges::any_of(name, absl::ascii_iscntrl)) {
    return Invalid("name must be 1 to ", kMaxNameBytes, " bytes, with no control characters");
  }
  if (std::ranges::find(earlier, name, &Model::name) != earlier.end()) {
    return Invalid("name is a duplicate of an earlier model's");
  }
  if (!config.has_operator_()) return Invalid("operator is missing");
  absl::StatusOr<Operator> op = ReadOperator(config.operator_(), folder);
  if (!op.ok()) return Invalid("operator.", op.status().message());
  return Model(name, *std::move(op));
}

// The defaults, raised where one of the models would not work under them.
Limits DefaultLimits(const std::vector<Model>& models) {
  Limits limits;
  for (const Model& model : models) {
    const int64_t chunk_bytes = kChunkTokens * (model.input_bytes + model.output_bytes);
    limits.max_batch_bytes = std::max(limits.max_batch_bytes, chunk_bytes);
    limits.transfer_bytes =
        std::max(limits.transfer_bytes, RoundUp(StateBytes(model.op.spec), kStagingAlignment));
  }
  return limits;
}

absl::Status ReadLimits(const v1::LimitsConfig& config, Limits& limits) {
  // Sums and products of values within these bounds stay far from overflow.
  constexpr int64_t kMaxBytes = int64_t{1} << 44;
  constexpr int64_t kMaxCount = 1 << 30;
  constexpr int64_t kMinBytes = 4096;
  constexpr double kMaxSeconds = 1e9;

  KeyReader keys(config);
  keys.ReadInteger("state_pool_bytes", 1, kMaxBytes, limits.state_pool_bytes);
  keys.ReadInteger("prefill_slots", 1, 1 << 16, limits.prefill_slots);
  keys.ReadInteger("max_sessions", 1, kMaxCount, limits.max_sessions);
  keys.ReadInteger("max_tombstones", 1, kMaxCount, limits.max_tombstones);

  // Protobuf cannot handle a message of 2 GiB.
  keys.ReadInteger("max_message_bytes", kMinBytes, kGiB, limits.max_message_bytes);
  limits.staging_bytes = std::max(limits.staging_bytes, 4 * limits.max_message_bytes);
  limits.transport_bytes = std::max(limits.transport_bytes, 8 * limits.max_message_bytes);
  keys.ReadInteger("staging_bytes", kMinBytes, kMaxBytes, limits.staging_bytes);
  keys.ReadInteger("transfer_bytes", 1, kMaxBytes, limits.transfer_bytes);
  keys.ReadInteger("reply_cache_bytes", 0, kMaxBytes, limits.reply_cache_bytes);
  keys.ReadInteger("transport_bytes", std::max(64 * kMiB, 2 * limits.max_message_bytes), kMaxBytes,
                   limits.transport_bytes);

  keys.ReadInteger("max_appends_per_message", 1, 1 << 16, limits.max_appends_per_message);
  keys.ReadInteger("max_queued_appends", 1, kMaxCount, limits.max_queued_appends);
  keys.ReadInteger("max_queued_appends_per_session", 1, 4096,
                   limits.max_queued_appends_per_session);

  keys.ReadInteger("lanes", 1, 16, limits.lanes);
  keys.ReadInteger("max_batch_sessions", 1, 1 << 15, limits.max_batch_sessions);
  keys.ReadInteger("max_batch_bytes", 1, 16 * kGiB, limits.max_batch_bytes);
  keys.ReadInteger("prefill_slice_tokens", kChunkTokens, 1 << 20, limits.prefill_slice_tokens);
  if (limits.prefill_slice_tokens % kChunkTokens != 0) {
    keys.Fail("prefill_slice_tokens", "must be a multiple of ", kChunkTokens, ", not ",
              limits.prefill_slice_tokens);
  }

  double idle = absl::ToDoubleSeconds(limits.idle_timeout);
  double grace = absl::ToDoubleSeconds(limits.shutdown_grace);
  keys.ReadNumber("idle_timeout_seconds", 0, kMaxSeconds, idle);
  keys.ReadNumber("shutdown_grace_seconds", 0, kMaxSeconds, grace);
  limits.idle_timeout = idle == 0 ? absl::InfiniteDuration() : absl::Seconds(idle);
  limits.shutdown_grace = absl::Seconds(grace);
  return keys.status();
}

absl::StatusOr<Config> ReadConfig(const std::filesystem::path& path) {
  const absl::StatusOr<v1::Config> file = ParseFile(path);
  if (!file.ok()) return file.status();
  if (file->models().empty()) return Invalid("models must list at least one model");

  Config config;
  for (const v1::ModelConfig& entry : file->models()) {
    absl::StatusOr<Model> model = ReadModel(entry, config.models, path.parent_path());
    if (!model.ok()) {
      return Invalid("models[", config.models.size(), "] (", Quote(entry.name()),
                     "): ", model.status().message());
    }
    config.models.push_back(*std::move(model));
  }
  config.limits = DefaultLimits(config.models);
  const absl::Status status = ReadLimits(file->limits(), config.limits);
  if (!status.ok()) return Invalid("limits.", status.message());
  return config;
}

}  // namespace

absl::StatusOr<Config> LoadConfig(const std::filesystem::path& path) {
  absl::StatusOr<Config> config = ReadConfig(path);
  if (!config.ok()) return Invalid(path.string(), ": ", config.status().message());
  return config;
}

}  // namespace rondo
