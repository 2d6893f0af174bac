#include "server/config/checkpoint_flags.h"

#include <string_view>
#include <system_error>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "utf8_validity.h"

namespace rondo {
namespace {

// A path is any bytes, but a name must be UTF-8. Bytes that are not are read as Latin-1.
std::string AsUtf8(const std::string& bytes) {
  if (utf8_range::IsStructurallyValid(bytes)) return bytes;
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xC0 | byte >> 6);
    text += static_cast<char>(byte < 0x80 ? byte : 0x80 | (byte & 0x3F));
  }
  return text;
}

}  // namespace

std::string DefaultModelName(const std::filesystem::path& folder) {
  // The added separator makes `x`, `x/` and `x/.` alike.
  std::error_code ignored;  // The loader reports a bad path.
  const std::filesystem::path full =
      (absolute(folder, ignored) / "").lexically_normal().parent_path();
  // The cache has models--ORG--REPO/snapshots/COMMIT.
  const std::string above = full.parent_path().parent_path().filename();
  std::string_view repository = above;
  if (full.parent_path().filename() == "snapshots" &&
      absl::ConsumePrefix(&repository, "models--")) {
    return AsUtf8(absl::StrReplaceAll(repository, {{"--", "/"}}));
  }
  return AsUtf8(full.filename());
}

}  // namespace rondo
