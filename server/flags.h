// The command line of rondo-server. docs/config.md, security.md and fleet.md explain the flags.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "server/config/config.h"
#include "server/fleet/fleet.h"
#include "server/rpc/access.h"

namespace rondo {

// A path or an address is empty only if it has no value.
struct Flags {
  std::filesystem::path config;
  CheckpointFlags checkpoint;
  bool check_architecture = false;
  std::filesystem::path state_dir;  // The default one, unless a flag gives or refuses it.
  std::string device = "auto";
  int threads = 0;  // 0 if the flag is absent.

  std::string listen = "127.0.0.1:50051";
  std::string metrics_listen = "127.0.0.1:9464";
  std::string health_listen;
  TlsFiles tls;
  std::filesystem::path identities;
  bool allow_unauthenticated = false;
  FleetFlags fleet;
  bool shared_memory = false;

  std::string log_format = "text";
  std::string log_level = "info";
};

// The flags, or else the status to exit with, after printing the help, the version or the mistake.
std::variant<Flags, int> ParseFlags(int argc, char** argv);

// N, for cuda:N.
std::optional<int> ParseGpuIndex(std::string_view device);

}  // namespace rondo
