#include "client/command/bookmark.h"

#include <xxhash.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/command/terminal.h"

namespace rondo::command {
namespace {

namespace fs = std::filesystem;

// Users' text may be too long for a file's name, or have slashes.
std::string FileName(std::string_view text) {
  return absl::StrFormat("%016x", XXH3_64bits(text.data(), text.size()));
}

fs::path Variable(const char* name) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing changes the environment.
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

fs::path FolderFor(std::string_view server, std::string_view identity, std::string_view id) {
  fs::path home = Variable("XDG_STATE_HOME");
  if (home.empty() && Variable("HOME").empty()) return {};
  if (home.empty()) home = Variable("HOME") / ".local/state";
  return home / "rondo-command" / FileName(absl::StrCat(server, "\n", identity, "\n", id));
}

std::string ReadFingerprint(const fs::path& path) {
  std::string fingerprint;
  std::ifstream(path) >> fingerprint;
  return fingerprint;
}

}  // namespace

Bookmark::Bookmark(const Remote& remote, const Target& target, std::string id)
    : remote_(remote),
      id_(std::move(id)),
      folder_(FolderFor(target.server, remote.server.identity, id_)) {}

void Bookmark::Write() const {
  const fs::path path = folder_ / FileName(remote_.model.name);
  if (!folder_.empty()) {
    if (ReadFingerprint(path) == remote_.model.fingerprint) return;
    std::error_code ignored;  // The file then cannot be written.
    fs::create_directories(folder_, ignored);
    if (std::ofstream(path) << remote_.model.fingerprint << "\n" << std::flush) return;
  }
  Tell("a loss of session '%s' may go unnoticed, since it cannot be noted in %s", id_,
       folder_.empty() ? "$XDG_STATE_HOME" : folder_.parent_path().native());
}

void Bookmark::Remove() const {
  if (folder_.empty()) return;
  std::error_code ignored;  // There may be no bookmark, or others beside it.
  fs::remove(folder_ / FileName(remote_.model.name), ignored);
  fs::remove(folder_, ignored);
}

std::optional<std::string> Bookmark::ExplainUnknown() const {
  std::optional<std::string> loss;
  std::error_code ignored;  // No folder means no bookmarks.
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_, ignored)) {
    // A model that is no longer served may be this one, under an earlier name.
    const auto is_another_models = [&](const client::ModelInfo& model) {
      return model.name != remote_.model.name && entry.path().filename() == FileName(model.name);
    };
    if (std::ranges::any_of(remote_.server.models, is_another_models)) continue;
    const std::string fingerprint = ReadFingerprint(entry.path());
    if (fingerprint.empty() || fingerprint == remote_.model.fingerprint) {
      return absl::StrCat("session '", id_,
                          "' has been used before, but the server does not know it: the server "
                          "may have restarted without its state");
    }
    loss = absl::StrCat("session '", id_, "' belongs to other weights than those of model '",
                        remote_.model.name, "'");
  }
  return loss;
}

}  // namespace rondo::command
