#pragma once

#include <filesystem>
#include <string>

namespace rondo {

// What --checkpoint, --name and --dtype say. A string is empty if its flag is absent.
struct CheckpointFlags {
  std::filesystem::path folder;
  std::string name;
  std::string dtype;
};

// The folder's own name, or ORG/REPO for a snapshot in the Hub's cache, whose name is a commit's.
std::string DefaultModelName(const std::filesystem::path& folder);

}  // namespace rondo
