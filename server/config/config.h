#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/core/limits.h"
#include "server/model/model.h"

namespace rondo {

// What the flags settle, and the limits depend on.
struct Platform {
  bool gpu = false;
  bool state_dir = false;
};

struct Config {
  std::vector<Model> models;
  Limits limits;
  Platform platform;
  bool shared_memory = false;  // Clients on this host may pass tensors in memory that they share.
};

// Told how much of a model's checkpoint has been read.
using ReadProgress =
    std::function<void(std::string_view model, int64_t bytes_done, int64_t bytes_total)>;

// The default limits, raised where one of the models would not work under them.
Config DefaultConfig(std::vector<Model> models, const Platform& platform);

// Reads a file in the schema of proto/rondo/v1/config.proto, and the parameters and checkpoints
// that it points to. An error is one line that names the file and the key.
absl::StatusOr<Config> LoadConfig(const std::filesystem::path& path, const Platform& platform,
                                  const ReadProgress& on_progress);

// Serves a checkpoint as a language model that is named after its folder.
absl::StatusOr<Config> ConfigForCheckpoint(const std::filesystem::path& folder,
                                           const Platform& platform,
                                           const ReadProgress& on_progress);

}  // namespace rondo
