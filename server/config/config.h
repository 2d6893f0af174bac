#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/config/checkpoint_flags.h"
#include "server/model/model.h"

namespace rondo {

// Facts from the command line that the default limits depend on.
struct Platform {
  bool gpu = false;
  bool state_dir = false;
  // Told of each network before its weights are read. It refuses one that would not fit the device.
  std::function<absl::Status(const Network&)> reserve = [](const Network&) {
    return absl::OkStatus();
  };
};

struct Config {
  std::vector<Model> models;
  Limits limits;
  Platform platform;
  // The models whose max_context_tokens the file gives. Any other model's is lowered to fit.
  std::set<std::string> fixed_contexts;
  bool shared_memory = false;  // Clients on this host may pass tensors in memory that they share.
};

// Told how much of a model's checkpoint has been read.
using ReadProgress =
    std::function<void(std::string_view model, int64_t bytes_done, int64_t bytes_total)>;

// The default limits, raised where one of the models would not work under them.
Config DefaultConfig(std::vector<Model> models, const Platform& platform);

// Checks the whole file (see config_file.h), and only then loads the parameters and checkpoints
// that it names. An error is one line that names the file and the key.
absl::StatusOr<Config> LoadConfig(const std::filesystem::path& path, const Platform& platform,
                                  const ReadProgress& on_progress);

// Serves a checkpoint as a language model.
absl::StatusOr<Config> ConfigForCheckpoint(const CheckpointFlags& flags, const Platform& platform,
                                           const ReadProgress& on_progress);

}  // namespace rondo
