// Parses and checks a config. It reads no weights, so a mistake in any key is reported at once.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/config/checkpoint_flags.h"
#include "server/config/operator_config.h"
#include "server/model/load.h"

namespace rondo {

struct CheckpointSource {
  LoadOptions options;
  std::optional<int> layer;  // Nothing for the whole language model.
};

// A model that has yet to be loaded.
struct ModelSource {
  std::string name;
  std::variant<OperatorSource, CheckpointSource> from;
};

struct ConfigFile {
  std::vector<ModelSource> models;
  Limits limits;
  // The keys of `limits` that the file sets. Some other limits depend on the models and the device.
  std::set<std::string> given_limits;
};

// The file has the schema of proto/rondo/v1/config.proto. An error names the key, but not the file.
absl::StatusOr<ConfigFile> ParseConfigFile(const std::filesystem::path& path);

absl::StatusOr<ModelSource> ParseCheckpointFlags(const CheckpointFlags& flags);

// The same error, with the model's place in the file and its name before the message.
absl::Status InModel(size_t index, const std::string& name, const absl::Status& error);

}  // namespace rondo
