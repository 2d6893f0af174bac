// rondo-server: the choice of a device, wiring and signals.

#include <openssl/crypto.h>
#include <semaphore.h>

#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <variant>
#include <vector>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "server/backend/cpu/cpu_backend.h"
#include "server/backend/cuda/cuda_backend.h"
#include "server/base/address.h"
#include "server/base/small_file.h"
#include "server/config/capacity.h"
#include "server/config/config.h"
#include "server/config/identities.h"
#include "server/config/weight_budget.h"
#include "server/engine/engine.h"
#include "server/flags.h"
#include "server/fleet/fleet.h"
#include "server/fleet/volume.h"
#include "server/gateway/service.h"
#include "server/logging.h"
#include "server/metrics/metrics.h"
#include "server/metrics/metrics_server.h"
#include "server/model/examples.h"
#include "server/model/load.h"
#include "server/reports.h"
#include "server/rpc/access.h"
#include "server/rpc/rpc_server.h"
#include "server/text/grammar/helper.h"
#include "server/triton/service.h"
#include "spdlog/spdlog.h"

#ifdef RONDO_WITH_TCMALLOC
#include "gperftools/malloc_extension.h"
#endif

namespace rondo {
namespace {

struct Gpu {
  int index = 0;
  int64_t free_bytes = 0;
};

// Nothing, for the CPU.
absl::StatusOr<std::optional<Gpu>> ChooseGpu(const std::string& flag) {
  if (flag == "cpu") return std::nullopt;
  const int index = ParseGpuIndex(flag).value_or(0);
#ifdef RONDO_WITH_CUDA
  const absl::StatusOr<int64_t> free_bytes = ProbeCudaDevice(index);
#else
  const absl::StatusOr<int64_t> free_bytes = absl::UnimplementedError("this build has no CUDA");
#endif
  if (free_bytes.ok()) return Gpu{.index = index, .free_bytes = *free_bytes};
  const std::string_view why = free_bytes.status().message();
  if (flag != "auto") return absl::UnavailableError(absl::StrCat("cannot use ", flag, ": ", why));
  spdlog::info("not using a GPU: {}", why);
  return std::nullopt;
}

absl::StatusOr<Config> ReadConfig(const Flags& flags, const Platform& platform) {
  ProgressLog log("reading weights");
  const ReadProgress progress = [&log](std::string_view model, int64_t done, int64_t total) {
    log.Report(model, done, total);
  };
  if (!flags.config.empty()) return LoadConfig(flags.config, platform, progress);
  if (!flags.checkpoint.folder.empty())
    return ConfigForCheckpoint(flags.checkpoint, platform, progress);
  return DefaultConfig(ExampleModels(), platform);
}

WeightBudget BudgetOf([[maybe_unused]] const std::optional<Gpu>& gpu) {
#ifdef RONDO_WITH_CUDA
  if (gpu)
    return {absl::StrCat("cuda:", gpu->index), [gpu] { return gpu->free_bytes; }, CudaWeightBytes};
#endif
  return {"the host", [] { return FreeHostBytes(); }, CpuWeightBytes};
}

// The size of the state pool: the config's state_pool_bytes if set. Otherwise it is 90% of the GPU
// memory that weights and buffers leave free, or the CPU's default.
absl::StatusOr<int64_t> PoolBytes(const Config& config,
                                  [[maybe_unused]] const std::optional<Gpu>& gpu) {
  const int64_t given = config.limits.state_pool_bytes;
#ifdef RONDO_WITH_CUDA
  if (gpu) {
    const int64_t needed = CudaBytesBeyondPool(MakeBackendOptions(config));
    if (needed + given >= gpu->free_bytes) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the models' weights and buffers need ", needed / kMiB, " MiB",
          given > 0 ? absl::StrCat(" and state_pool_bytes is ", given / kMiB, " MiB") : "",
          ", but cuda:", gpu->index, " has ", gpu->free_bytes / kMiB, " MiB free"));
    }
    // The driver needs room too, for kernels and graphs.
    return given > 0 ? given : (gpu->free_bytes - needed) / 10 * 9 / kMiB * kMiB;
  }
#endif
  return given > 0 ? given : DefaultCpuPoolBytes(config);
}

// Unless the config gives it, the folder has room for the sessions of every tier.
int64_t FolderBytes(const Limits& limits) {
  const Limits defaults;
  if (limits.folder_bytes != defaults.folder_bytes) return limits.folder_bytes;
  return limits.state_pool_bytes + limits.host_tier_bytes + defaults.disk_tier_bytes;
}

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(const Config& config, const Capacity& capacity,
                                                     [[maybe_unused]] const std::optional<Gpu>& gpu,
                                                     int cpu_threads) {
  BackendOptions options = MakeBackendOptions(config);
  options.staging_bytes =
      Engine::StagingBytes(capacity.plans, config.limits, config.platform.state_dir);
  std::vector<int64_t> totals;
  totals.reserve(config.models.size());
  for (const Model& model : config.models) {
    const Network* network = NetworkOf(model.program);
    totals.push_back(network != nullptr ? WeightBytes(*network) : 0);
  }
  options.on_loaded = [&config, totals, log = ProgressLog("loading weights"),
                       done = std::vector<int64_t>(totals.size())](int index,
                                                                   int64_t bytes) mutable {
    log.Report(config.models[index].name, done[index] += bytes, totals[index]);
  };
#ifdef RONDO_WITH_CUDA
  if (gpu) return MakeCudaBackend(gpu->index, options);
#endif
  return MakeCpuBackend(options, cpu_threads);
}

std::vector<StoredModel> StoredModels(const Config& config) {
  std::vector<StoredModel> models;
  models.reserve(config.models.size());
  for (const Model& model : config.models) {
    models.push_back({model.name, model.fingerprint, model.program});
  }
  return models;
}

// Null for a lone server.
absl::StatusOr<std::unique_ptr<Volume>> OpenVolume(const Flags& flags, const Config& config) {
  if (!flags.fleet.valkey.empty()) return Volume::Open(flags.state_dir, StoredModels(config));
  if (flags.state_dir.empty() || !Volume::IsAt(flags.state_dir)) return nullptr;
  return absl::FailedPreconditionError(
      absl::StrCat("the state folder ", flags.state_dir.string(),
                   " is a fleet's, and a server without --valkey would not find its sessions"));
}

// Null without a folder.
absl::StatusOr<std::unique_ptr<Disk>> OpenDisk(const Flags& flags, const Config& config,
                                               const Volume* volume) {
  if (flags.state_dir.empty()) return nullptr;
  const std::filesystem::path path = volume != nullptr ? volume->folder() : flags.state_dir;
  Inventory inventory;
  ABSL_ASSIGN_OR_RETURN(
      auto folder,
      StateFolder::Open(path, volume != nullptr ? volume->models() : StoredModels(config),
                        inventory, volume != nullptr ? volume->pages() : ""));
  LogInventory(path, inventory);
  const Disk::Options options{.max_tombstones =
                                  volume != nullptr ? 0 : config.limits.max_tombstones};
  return std::make_unique<Disk>(std::move(folder), std::move(inventory), options);
}

Quotas QuotasOf(const std::vector<Identity>& identities) {
  Quotas quotas;
  for (const Identity& identity : identities) quotas[identity.name] = identity.quota;
  return quotas;
}

// Random, so that a request meant for an earlier run of the server matches no session of this one.
// Below 2^53, so that a client can pass it through a double.
Epoch RandomEpoch() { return Epoch{absl::Uniform<uint64_t>(absl::BitGen(), 1, uint64_t{1} << 52)}; }

// A handler and not sigwait, since libraries start threads before main, with no signal blocked.
sem_t stop_requests;

void RequestStop(int /*signal*/ = 0) { sem_post(&stop_requests); }

void OnStopSignals(void (*handler)(int)) {
  std::signal(SIGINT, handler);
  std::signal(SIGTERM, handler);
  if (std::signal(SIGHUP, handler) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // As under nohup.
}

void CatchSignals() {
  sem_init(&stop_requests, /*pshared=*/0, /*value=*/0);
  OnStopSignals(RequestStop);
  // Neither a lost reader of the log nor a limit on the size of files may lose the sessions.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

// A replica that served before this would let a rolling update stop one that works. False if the
// server is to stop instead.
bool AwaitDirectory(const Fleet& fleet) {
  while (!fleet.has_joined()) {
    if (sem_trywait(&stop_requests) == 0) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}

// Returns once the engine has drained.
absl::Status ServeUntilStopped(const Flags& flags, RpcServer& rpc_server, const Access& access,
                               int metrics_port) {
  std::string health;
  ABSL_ASSIGN_OR_RETURN(const int port, rpc_server.Start(flags.listen));
  if (!flags.health_listen.empty()) {
    ABSL_ASSIGN_OR_RETURN(const int health_port, rpc_server.StartHealth(flags.health_listen));
    health = absl::StrCat(", health on ", HostOf(flags.health_listen), ":", health_port);
  }
  if (const auto warning = access.WarningFor(flags.listen)) spdlog::warn("{}", *warning);
  spdlog::info("serving gRPC on {}:{}, metrics on {}:{}{}", HostOf(flags.listen), port,
               HostOf(flags.metrics_listen), metrics_port, health);

  while (sem_wait(&stop_requests) != 0) continue;  // The handler itself may interrupt the wait.
  spdlog::info("stopping: finishing the work already accepted{}",
               flags.state_dir.empty() ? "" : ", then saving every session");
  ABSL_RETURN_IF_ERROR(rpc_server.Stop());
  spdlog::info("stopped");
  return absl::OkStatus();
}

absl::Status CheckArchitecture(const std::filesystem::path& checkpoint) {
  const std::filesystem::path path = checkpoint / "config.json";
  const absl::StatusOr<std::string> config = ReadSmallFile(path);
  if (config.ok()) return TensorsOfLanguageModel(*config).status();
  return absl::InvalidArgumentError(absl::StrCat(path.string(), " ", config.status().message()));
}

absl::Status Serve(const Flags& flags) {
  // Without a handler, the first process of a container would never get the signal.
  OnStopSignals([](int /*signal*/) { std::_Exit(EXIT_SUCCESS); });

  std::vector<Identity> identities;
  if (!flags.identities.empty()) {
    ABSL_ASSIGN_OR_RETURN(identities, LoadIdentities(flags.identities));
  }
  ABSL_ASSIGN_OR_RETURN(const Access access, Access::Make(flags.tls, identities));
  if (!flags.allow_unauthenticated) {
    ABSL_RETURN_IF_ERROR(access.CheckExposure(flags.listen));
  }

  ABSL_ASSIGN_OR_RETURN(const std::optional<Gpu> gpu, ChooseGpu(flags.device));
  WeightBudget budget = BudgetOf(gpu);
  const Platform platform{.gpu = gpu.has_value(),
                          .state_dir = !flags.state_dir.empty(),
                          .reserve = std::bind_front(&WeightBudget::Reserve, &budget)};
  ABSL_ASSIGN_OR_RETURN(Config config, ReadConfig(flags, platform));
  config.shared_memory = flags.shared_memory;
  ABSL_ASSIGN_OR_RETURN(config.limits.state_pool_bytes, PoolBytes(config, gpu));
  config.limits.folder_bytes = FolderBytes(config.limits);
  ABSL_ASSIGN_OR_RETURN(Capacity capacity, PlanCapacity(config));
  ABSL_ASSIGN_OR_RETURN(auto backend, MakeBackend(config, capacity, gpu, flags.threads));
  FitToBackend(config.limits, *backend, capacity);
  LogSetup(config, capacity, *backend);
  Metrics metrics(config, capacity, backend->DescribeDevice());

  // Until here a signal ends the process at once. From here on every way out drains the engine, so
  // that a failed start does not look like a crash to the next.
  CatchSignals();
  ABSL_ASSIGN_OR_RETURN(const auto volume, OpenVolume(flags, config));
  Fleet* running_fleet = nullptr;  // Set before Join, and so before any job.
  ABSL_ASSIGN_OR_RETURN(auto disk, OpenDisk(flags, config, volume.get()));
  std::function<void(FleetJob)> start_fleet_job;
  if (volume) start_fleet_job = [&](FleetJob job) { running_fleet->Start(std::move(job)); };
  Engine engine(std::move(backend),
                {.models = capacity.plans,
                 .limits = config.limits,
                 .quotas = QuotasOf(identities),
                 .first_epoch = RandomEpoch(),
                 .on_batch = [&metrics](const BatchJob& batch) { metrics.RecordBatch(batch); },
                 .on_state_event =
                     [&metrics, log = StateLog(config)](const StateEvent& event) mutable {
                       metrics.RecordStateEvent(event);
                       log.Report(event);
                     },
                 .on_failure = [] { RequestStop(); },
                 .start_fleet_job = start_fleet_job},
                std::move(disk));
  if (const int64_t lost = engine.CollectStats().lost_sessions; lost > 0) {
    spdlog::warn("{} sessions are lost, to a crash or with their files, and have not been closed",
                 lost);
  }
  std::unique_ptr<Fleet> fleet;
  if (volume) {
    ABSL_ASSIGN_OR_RETURN(fleet, Fleet::Make(flags.fleet, config, *volume, engine, metrics));
    running_fleet = fleet.get();
    fleet->Join();
  }
  ABSL_ASSIGN_OR_RETURN(const auto metrics_server,
                        MetricsServer::Start(flags.metrics_listen, metrics, engine));
  if (fleet && !AwaitDirectory(*fleet)) return engine.Drain();
  RpcServer rpc_server(config, capacity, access, engine, metrics);
  rpc_server.Host(triton::MakeService(rpc_server.environment(), access, capacity));
  rpc_server.Host(gateway::MakeService(rpc_server.environment(), access, capacity));
  return ServeUntilStopped(flags, rpc_server, access, metrics_server->port());
}

}  // namespace
}  // namespace rondo

int main(int argc, char** argv) {
  if (argc == 2 && argv[1] == rondo::kGrammarHelperFlag) return rondo::RunGrammarHelper();
  // OpenSSL's exit handler would free state that gRPC's threads still use (gRPC issue 38539).
  // Only the first call into OpenSSL can turn it off.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
#ifdef RONDO_WITH_TCMALLOC
  // Giving a large message's pages back to the system would stall other threads for milliseconds.
  MallocExtension::instance()->SetMemoryReleaseRate(0);
#endif
  const std::variant<rondo::Flags, int> parsed = rondo::ParseFlags(argc, argv);
  const auto* flags = std::get_if<rondo::Flags>(&parsed);
  if (flags == nullptr) return std::get<int>(parsed);

  rondo::StartLogging(
      flags->log_format == "json" ? rondo::LogFormat::kJson : rondo::LogFormat::kText,
      spdlog::level::from_str(flags->log_level));
  const absl::Status status = flags->check_architecture
                                  ? rondo::CheckArchitecture(flags->checkpoint.folder)
                                  : rondo::Serve(*flags);
  if (!status.ok()) spdlog::error("{}", status.message());
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
