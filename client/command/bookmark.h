// What this machine remembers of the sessions that the command has used. To a server, a new id and
// one that it has forgotten are both unknown. A bookmark tells them apart.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "client/command/remote.h"

namespace rondo::command {

// A file under $XDG_STATE_HOME/rondo-command, in a folder for the server's address, the identity
// and the id. It is named after the model, and holds the model's fingerprint.
class Bookmark {
 public:
  // `remote` must outlive this object.
  Bookmark(const Remote& remote, const Target& target, std::string id);

  // Records that the session exists. A failure only prints a warning.
  void Write() const;
  void Remove() const;

  // Call it when the server does not know the id. If this machine has used the id before, returns a
  // message that says why its state is gone.
  std::optional<std::string> ExplainUnknown() const;

 private:
  const Remote& remote_;
  const std::string id_;
  const std::filesystem::path folder_;  // Empty if the user has no home.
};

}  // namespace rondo::command
