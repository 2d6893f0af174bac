#include "server/flags.h"

#include <cstdint>
#include <cstdlib>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/base/address.h"
#include "server/base/refusal.h"

namespace rondo {
namespace {

// CLI11's validators return the complaint, or nothing.
std::string CheckDevice(const std::string& device) {
  if (device == "auto" || device == "cpu" || ParseGpuIndex(device)) return "";
  return absl::StrCat(Quote(device), " is not auto, cpu or cuda:N");
}

std::string CheckAddress(const std::string& address) {
  return PortOf(address) ? "" : absl::StrCat(Quote(address), " is not HOST:PORT");
}

// An unset variable in a script must not quietly turn off authentication or saving.
std::string CheckPath(const std::string& path) { return path.empty() ? "the path is empty" : ""; }

// Empty for port 0, where no client could find its sessions again.
std::filesystem::path DefaultStateDir(const std::string& listen) {
  const int port = PortOf(listen).value_or(0);
  if (port == 0) return {};
  const std::string folder = absl::StrCat("rondo/", port);
  for (const auto& [variable, below] :
       {std::pair{"XDG_STATE_HOME", ""}, {"HOME", ".local/state"}}) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets the environment.
    const char* home = std::getenv(variable);
    // The XDG specification has a relative path ignored.
    if (home != nullptr && *home == '/') return std::filesystem::path(home) / below / folder;
  }
  throw CLI::ValidationError(
      "neither XDG_STATE_HOME nor HOME names a folder for sessions: give --state-dir or "
      "--no-state-dir");
}

void DeclareFlags(CLI::App& app, Flags& flags) {
  const auto path = [&](const char* name, const char* type, std::filesystem::path& value,
                        const char* help) {
    return app.add_option(name, value, help)->type_name(type)->check(CheckPath);
  };
  const auto address = [&](const char* name, std::string& value, const char* help) {
    return app.add_option(name, value, help)->type_name("HOST:PORT")->check(CheckAddress);
  };
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", "rondo-server " RONDO_VERSION);

  CLI::Option* config =
      path("--config", "FILE", flags.config, "Models and limits; by default, two example models");
  CLI::Option* checkpoint = path("--checkpoint", "DIR", flags.checkpoint.folder,
                                 "Serves a Hugging Face folder as a language model")
                                ->excludes(config);
  app.add_option("--name", flags.checkpoint.name,
                 "Its name; by default the folder's or repository's")
      ->type_name("NAME")
      ->check([](const std::string& name) { return name.empty() ? "the name is empty" : ""; })
      ->needs(checkpoint);
  app.add_option("--dtype", flags.checkpoint.dtype, "What it runs in; by default the checkpoint's")
      ->check(CLI::IsMember({"bf16", "fp16", "fp32"}))
      ->needs(checkpoint);
  app.add_flag("--check-architecture", flags.check_architecture,
               "Only says whether its config.json can be served; needs no weights")
      ->needs(checkpoint);
  CLI::Option* state_dir = path("--state-dir", "DIR", flags.state_dir,
                                "Where sessions are saved; by default ~/.local/state/rondo/PORT");
  app.add_flag("--no-state-dir", "Saves nothing: sessions end with the server")
      ->excludes(state_dir);
  app.add_option("--device", flags.device, "auto takes cuda:0 if it can, otherwise the CPU")
      ->type_name("auto|cpu|cuda:N")
      ->check(CheckDevice);
  app.add_option("--threads", flags.threads, "For models on the CPU; by default one for each core")
      ->type_name("N")
      ->default_str("")
      ->check(CLI::Range(1, 1024));

  address("--listen", flags.listen, "Address for gRPC; port 0 picks a free one");
  address("--metrics-listen", flags.metrics_listen, "Address for /metrics");
  address("--health-listen", flags.health_listen, "Address for plaintext gRPC health checks only");
  CLI::Option* certificate =
      path("--tls-cert", "FILE", flags.tls.certificate, "The server's certificate chain, in PEM");
  certificate->needs(
      path("--tls-key", "FILE", flags.tls.key, "Its private key")->needs(certificate));
  path("--tls-client-ca", "FILE", flags.tls.client_ca, "Requires client certificates from this CA")
      ->needs(certificate);
  path("--identities", "FILE", flags.identities, "Who may call, with their tokens and quotas");
  app.add_flag("--allow-unauthenticated", flags.allow_unauthenticated,
               "Lets --listen go beyond loopback with no authentication");
  app.add_flag("--shared-memory", flags.shared_memory,
               "Lets clients on this host pass tensors in shared memory");

  FleetFlags& fleet = flags.fleet;
  CLI::Option* valkey = address("--valkey", fleet.valkey, "Joins the fleet with this directory");
  valkey->needs(state_dir);
  path("--valkey-password-file", "FILE", fleet.valkey_password_file, "Its password")->needs(valkey);
  valkey->needs(address("--peer-listen", fleet.peer_listen, "Address for other replicas' calls")
                    ->needs(valkey));
  app.add_option("--peer-host", fleet.peer_host, "The host that they call, if not that one")
      ->type_name("HOST")
      ->needs(valkey);
  valkey->needs(
      path("--peer-secret", "FILE", fleet.peer_secret, "Signs those calls")->needs(valkey));

  app.add_option("--log-format", flags.log_format)->check(CLI::IsMember({"text", "json"}));
  app.add_option("--log-level", flags.log_level)
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}));
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return absl::StrCat("rondo-server: ", error.what(), " (see --help)\n");
  });
}

}  // namespace

std::variant<Flags, int> ParseFlags(int argc, char** argv) {
  CLI::App app("Serves recurrent and hybrid models over gRPC.", "rondo-server");
  Flags flags;
  DeclareFlags(app, flags);
  try {
    app.parse(argc, argv);
    if (flags.state_dir.empty() && app.count("--no-state-dir") == 0 && !flags.check_architecture) {
      flags.state_dir = DefaultStateDir(flags.listen);
    }
  } catch (const CLI::ParseError& error) {
    constexpr int kBadUsage = 2;
    return app.exit(error) == 0 ? EXIT_SUCCESS : kBadUsage;
  }
  return flags;
}

std::optional<int> ParseGpuIndex(std::string_view device) {
  int index = 0;
  const bool valid = absl::ConsumePrefix(&device, "cuda:") && absl::SimpleAtoi(device, &index);
  return valid && index >= 0 ? std::optional(index) : std::nullopt;
}

}  // namespace rondo
