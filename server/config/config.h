#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "server/core/limits.h"
#include "server/model/model.h"

namespace rondo {

struct Config {
  std::vector<Model> models;
  Limits limits;
};

// Reads a file in the schema of proto/rondo/v1/config.proto, and the parameters that it points to.
// An error is one line that names the file and the key.
absl::StatusOr<Config> LoadConfig(const std::filesystem::path& path);

}  // namespace rondo
