#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace rondo {

// Runs Lua scripts on a Valkey server. Thread-safe: each call has a connection to itself, and
// waits at most two seconds for each step. A script that timed out may still run, at any time.
class Valkey {
 public:
  // `address` is HOST:PORT. An empty password is none.
  Valkey(std::string address, std::string password);
  ~Valkey();

  // ARGV is the id of the server's process, and then `arguments`. The script must return a list.
  // Its numbers come back in decimal, and `false` as an empty string.
  absl::StatusOr<std::vector<std::string>> Run(std::string_view script,
                                               std::span<const std::string> arguments);

 private:
  struct Connection;

  absl::StatusOr<std::unique_ptr<Connection>> TakeConnection();
  absl::StatusOr<std::unique_ptr<Connection>> Connect() const;

  const std::string address_;
  const std::string password_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Connection>> idle_;
};

}  // namespace rondo
