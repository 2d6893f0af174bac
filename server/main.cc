// rondo-server: flags, the choice of a device, wiring and signals.

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/random/random.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/backend/cpu/cpu_backend.h"
#include "server/backend/cuda/cuda_backend.h"
#include "server/config/capacity.h"
#include "server/config/config.h"
#include "server/engine/engine.h"
#include "server/logging.h"
#include "server/metrics/metrics.h"
#include "server/metrics/metrics_server.h"
#include "server/model/examples.h"
#include "server/rpc/rpc_server.h"
#include "spdlog/spdlog.h"

namespace rondo {
namespace {

struct Flags {
  std::optional<std::string> config;
  std::string listen = "127.0.0.1:50051";
  std::string metrics_listen = "127.0.0.1:9464";
  std::string device = "auto";
  std::string log_format = "text";
  std::string log_level = "info";
};

std::optional<int> ParseGpuIndex(std::string_view device) {
  int index = 0;
  const bool valid = absl::ConsumePrefix(&device, "cuda:") && absl::SimpleAtoi(device, &index);
  return valid && index >= 0 ? std::optional(index) : std::nullopt;
}

std::string_view HostOf(std::string_view address) { return address.substr(0, address.rfind(':')); }

// CLI11's validators return the complaint, or nothing.
std::string CheckDevice(const std::string& device) {
  if (device == "auto" || device == "cpu" || ParseGpuIndex(device)) return "";
  return absl::StrCat(Quote(device), " is not auto, cpu or cuda:N");
}

std::string CheckAddress(const std::string& address) {
  const std::string_view host = HostOf(address);
  uint32_t port = 0;
  const bool valid = !host.empty() && host != address &&
                     absl::SimpleAtoi(address.substr(host.size() + 1), &port) && port <= 65535;
  return valid ? "" : absl::StrCat(Quote(address), " is not HOST:PORT");
}

void DeclareFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", "rondo-server " RONDO_VERSION);
  app.add_option("--config", flags.config, "Models and limits; without it, two example models")
      ->type_name("FILE");
  app.add_option("--listen", flags.listen, "Address for gRPC; port 0 picks a free one")
      ->type_name("HOST:PORT")
      ->check(CheckAddress);
  app.add_option("--metrics-listen", flags.metrics_listen, "Address for /metrics")
      ->type_name("HOST:PORT")
      ->check(CheckAddress);
  app.add_option("--device", flags.device, "auto takes cuda:0 if it can, otherwise the CPU")
      ->type_name("auto|cpu|cuda:N")
      ->check(CheckDevice);
  app.add_option("--log-format", flags.log_format)->check(CLI::IsMember({"text", "json"}));
  app.add_option("--log-level", flags.log_level)
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}));
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return absl::StrCat("rondo-server: ", error.what(), " (see --help)\n");
  });
}

struct Device {
  std::optional<int> gpu;
  int64_t default_pool_bytes = kGiB;
  std::string why_no_gpu;  // Set if `auto` wanted one.
};

absl::StatusOr<Device> ChooseDevice(const std::string& flag, const Limits& limits) {
  if (flag == "cpu") return Device{};
  const int gpu = ParseGpuIndex(flag).value_or(0);
#ifdef RONDO_WITH_CUDA
  const absl::StatusOr<int64_t> free_bytes = ProbeCudaDevice(gpu);
#else
  const absl::StatusOr<int64_t> free_bytes = absl::UnimplementedError("this build has no CUDA");
#endif
  if (!free_bytes.ok()) {
    const std::string_view why = free_bytes.status().message();
    if (flag == "auto") return Device{.why_no_gpu = std::string(why)};
    return absl::UnavailableError(absl::StrCat("cannot use ", flag, ": ", why));
  }
  // The lanes' buffers are on the device too, and the driver needs room for kernels and graphs.
  const int64_t lane_bytes = limits.lanes * limits.max_batch_bytes;
  const int64_t pool_mib = (*free_bytes - lane_bytes) / 10 * 9 / kMiB;
  return Device{.gpu = gpu, .default_pool_bytes = std::max<int64_t>(pool_mib, 0) * kMiB};
}

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend([[maybe_unused]] const Device& device,
                                                     const BackendOptions& options) {
#ifdef RONDO_WITH_CUDA
  if (device.gpu) return MakeCudaBackend(*device.gpu, options);
#endif
  return MakeCpuBackend(options);
}

// Random, so that a request meant for an earlier run of the server matches no session of this one.
// Below 2^53, so that a client can pass it through a double.
Epoch RandomEpoch() { return Epoch{absl::Uniform<uint64_t>(absl::BitGen(), 1, uint64_t{1} << 52)}; }

void LogSetup(const Config& config, const Capacity& capacity, const Device& device,
              const Backend& backend) {
  if (!device.why_no_gpu.empty()) spdlog::info("not using a GPU: {}", device.why_no_gpu);
  spdlog::info("rondo-server {} on device {}, with a state pool of {:.1f} MiB", RONDO_VERSION,
               backend.DescribeDevice(),
               static_cast<double>(config.limits.state_pool_bytes) / kMiB);
  for (int index = 0; index < std::ssize(config.models); ++index) {
    const Model& model = config.models[index];
    spdlog::info("model {} ({}, {}): {} sessions fit; decode kernel: {}; prefill kernel: {}",
                 model.name, NameOf(model.op.spec.family), NameOf(model.op.spec.dtype),
                 capacity.sessions[index], backend.DescribeKernel(index, Phase::kDecode),
                 backend.DescribeKernel(index, Phase::kPrefill));
  }
}

// Call before there are other threads: they inherit the mask, so only sigwait sees these signals.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

absl::Status Serve(const Flags& flags) {
  const sigset_t stop_signals = BlockStopSignals();
  std::signal(SIGPIPE, SIG_IGN);  // Losing the reader of the log must not lose the sessions.

  absl::StatusOr<Config> config =
      flags.config ? LoadConfig(*flags.config) : Config{.models = ExampleModels()};
  if (!config.ok()) return config.status();
  const absl::StatusOr<Device> device = ChooseDevice(flags.device, config->limits);
  if (!device.ok()) return device.status();
  if (config->limits.state_pool_bytes == 0) {
    config->limits.state_pool_bytes = device->default_pool_bytes;
  }
  absl::StatusOr<Capacity> capacity = PlanCapacity(*config);
  if (!capacity.ok()) return capacity.status();
  auto backend = MakeBackend(*device, MakeBackendOptions(*config));
  if (!backend.ok()) return backend.status();
  FitToBackend(config->limits, **backend, *capacity);

  Metrics metrics(*config, capacity->sessions, (*backend)->DescribeDevice());
  Engine engine(*std::move(backend),
                {.models = capacity->plans,
                 .limits = config->limits,
                 .first_epoch = RandomEpoch(),
                 .on_batch = [&metrics](const BatchJob& batch) { metrics.RecordBatch(batch); },
                 .on_failure = [] { kill(getpid(), SIGTERM); }});
  const auto metrics_server = MetricsServer::Start(flags.metrics_listen, metrics, engine);
  if (!metrics_server.ok()) return metrics_server.status();
  RpcServer rpc_server(*config, *capacity, engine, metrics);
  const absl::StatusOr<int> port = rpc_server.Start(flags.listen);
  if (!port.ok()) return port.status();

  LogSetup(*config, *capacity, *device, engine.backend());
  spdlog::info("serving gRPC on {}:{}, metrics on {}:{}", HostOf(flags.listen), *port,
               HostOf(flags.metrics_listen), metrics_server->port());

  int signal = 0;
  sigwait(&stop_signals, &signal);
  spdlog::info("stopping: finishing the work already accepted");
  if (const absl::Status status = rpc_server.Stop(); !status.ok()) {
    return absl::InternalError(absl::StrCat("the device failed: ", status.message()));
  }
  spdlog::info("stopped");
  return absl::OkStatus();
}

}  // namespace
}  // namespace rondo

int main(int argc, char** argv) {
  CLI::App app("Serves recurrent layers over gRPC.", "rondo-server");
  rondo::Flags flags;
  rondo::DeclareFlags(app, flags);
  CLI11_PARSE(app, argc, argv);

  rondo::StartLogging(
      flags.log_format == "json" ? rondo::LogFormat::kJson : rondo::LogFormat::kText,
      spdlog::level::from_str(flags.log_level));
  const absl::Status status = rondo::Serve(flags);
  if (!status.ok()) spdlog::error("{}", status.message());
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
