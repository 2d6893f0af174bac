#pragma once

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/base/limits.h"

namespace rondo {

// The text of a config, a key or a certificate. An error is worded to follow the file's name.
inline absl::StatusOr<std::string> ReadSmallFile(const std::filesystem::path& path) {
  std::string text(kMiB, '\0');
  std::ifstream file(path, std::ios::binary);
  text.resize(file.read(text.data(), kMiB).gcount());
  // Editors on Windows start a file with a byte-order mark.
  if (file.eof()) return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  if (file.good()) return absl::InvalidArgumentError("is larger than the 1 MiB that it may have");
  return absl::InvalidArgumentError(
      absl::StrCat("cannot be read: ", std::generic_category().message(errno)));
}

}  // namespace rondo
