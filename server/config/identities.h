#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/limits.h"

namespace rondo {

struct Identity {
  std::string name;
  std::vector<std::string> tokens;  // No two in a file are the same.
  Quota quota;
};

// Reads a file in the schema `Identities` of proto/rondo/v1/config.proto. An error is one line that
// names the file, and never quotes a token.
absl::StatusOr<std::vector<Identity>> LoadIdentities(const std::filesystem::path& path);

}  // namespace rondo
