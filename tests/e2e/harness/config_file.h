// Writes the config of a test server.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernels/operator.h"

namespace rondo::test {

// A layer if it has an index, and otherwise a language model.
struct CheckpointModel {
  std::filesystem::path folder;
  std::optional<int> index;
  bool same_bits = true;
  std::optional<DType> dtype;
  std::optional<int64_t> max_context_tokens;
  bool prefix_cache = true;
  bool speculation = true;
};

struct Config {
  std::map<std::string, Operator> models;
  std::map<std::string, CheckpointModel> checkpoints;
  // By their keys in the config. Memory that is not named here gets a small budget.
  std::map<std::string, double> limits;
  // Config files whose models are served too.
  std::vector<std::filesystem::path> includes;
};

// Returns the path of the file. Parameters go beside it.
std::filesystem::path WriteConfig(const Config& config, const std::filesystem::path& folder);

}  // namespace rondo::test
