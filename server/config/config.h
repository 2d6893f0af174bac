#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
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
  // The models whose max_context_tokens the file gives. That of any other is lowered to what fits.
  std::set<std::string> fixed_contexts;
  bool shared_memory = false;  // Clients on this host may pass tensors in memory that they share.
  absl::Duration transfer_stall = absl::Seconds(30);  // How long a transfer waits for its client.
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

// What --checkpoint, --name and --dtype say. A string is empty if its flag is absent.
struct CheckpointFlags {
  std::filesystem::path folder;
  std::string name;
  std::string dtype;
};

// The folder's own name, or ORG/REPO for a snapshot in the Hub's cache, whose name is a commit's.
std::string DefaultModelName(const std::filesystem::path& folder);

// Serves a checkpoint as a language model.
absl::StatusOr<Config> ConfigForCheckpoint(const CheckpointFlags& flags, const Platform& platform,
                                           const ReadProgress& on_progress);

}  // namespace rondo
