#include "server/backend/cuda/cuda_backend.h"

#include <algorithm>
#include <thread>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/cuda/chunk/split.h"
#include "kernels/cuda/launch.h"
#include "server/backend/cuda/batch_plan.h"
#include "server/backend/cuda/cuda_memory.h"
#include "server/backend/cuda/handles.h"
#include "server/backend/cuda/lane.h"
#include "server/backend/cuda/network_runner.h"
#include "server/backend/cuda/operator_runner.h"
#include "server/backend/cuda/result_checker.h"
#include "server/backend/cuda/state_copier.h"
#include "server/backend/cuda/turnstile.h"
#include "server/backend/cuda/weights.h"
#include "server/backend/journal_planner.h"
#include "server/backend/window_plan.h"

namespace rondo {
namespace {

using cuda::Check;

// Makes the device current.
absl::StatusOr<cudaDeviceProp> OpenDevice(int device) {
  int driver = 0;
  ABSL_RETURN_IF_ERROR(Check(cudaDriverGetVersion(&driver), "ask for the NVIDIA driver"));
  if (driver == 0) return absl::NotFoundError("no NVIDIA driver is installed");
  const std::string action = absl::StrFormat("use GPU %d", device);
  ABSL_RETURN_IF_ERROR(Check(cudaSetDevice(device), action));
  cudaDeviceProp properties;
  ABSL_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, device), action));
  if (properties.major < 8) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s is sm_%d%d, older than sm_80", properties.name, properties.major, properties.minor));
  }
  return properties;
}

// Where a lane's scratch memory starts in the pool. A batch uses it as the workspace of its chunk
// scans, followed by the scratch pages of its sliding windows. Exports, imports and the warm-up use
// it too, so it has room for a slot and a page of any model.
Slot ScratchOf(const BackendOptions& options, int lane) {
  int64_t bytes = cuda::kWorkspaceBytes;
  for (const Program& program : options.programs) {
    const StateLayout layout(program);
    bytes = std::max({bytes, layout.slot_bytes() + layout.page_bytes(),
                      cuda::kWorkspaceBytes + WindowPlan::ScratchBytes(layout.ring(), options)});
  }
  return ScratchSlot(options, lane, bytes);
}

bool HasOperators(const BackendOptions& options) {
  return std::ranges::any_of(options.programs,
                             [](const Program& program) { return !NetworkOf(program); });
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, const cudaDeviceProp& properties, const BackendOptions& options)
      : device_(device),
        name_(properties.name),
        gpu_(cuda::GpuOf(properties)),
        staging_bytes_(options.staging_bytes),
        planner_(options) {}

  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;

  ~CudaBackend() override {
    lanes_.clear();
    if (cudaSetDevice(device_) == cudaSuccess) static_cast<void>(cudaDeviceSynchronize());
  }

  absl::Status Allocate(const BackendOptions& options) {
    const auto pool_bytes = static_cast<int64_t>(ScratchOf(options, options.lanes));
    ABSL_ASSIGN_OR_RETURN(
        pool_, cuda::AllocateDevice<float>(pool_bytes / sizeof(float), "the state pool"));
    ABSL_ASSIGN_OR_RETURN(staging_, cuda::AllocatePinned<std::byte>(staging_bytes_, "staging"));
    if (options.device_staging_bytes > 0) {
      ABSL_ASSIGN_OR_RETURN(device_memory_,
                            cuda::MakeDeviceMemory(device_, options.device_staging_bytes));
    }
    if (ProductsMustNotOverlap(gpu_) && std::ranges::count_if(options.programs, NetworkOf) > 1) {
      ABSL_RETURN_IF_ERROR(network_turnstile_.emplace().Allocate());
    }
    for (int lane = 0; lane < options.lanes; ++lane) ABSL_RETURN_IF_ERROR(AddLane(options));
    for (const Program& program : options.programs)
      ABSL_RETURN_IF_ERROR(AddModel(options, program));
    return absl::OkStatus();
  }

  // Runs a tiny decode and prefill of every model, which loads the kernels of small batches and
  // shows that they run.
  absl::Status WarmUp(const BackendOptions& options) {
    for (int model = 0; model < std::ssize(models_); ++model) {
      if (models_[model].network) {
        ABSL_RETURN_IF_ERROR(models_[model].network->CaptureUsualGraphs());
      }
      const Page page{static_cast<int64_t>(resources_[0].scratch) +
                      models_[model].bound.slot_bytes()};
      const TokenRun empty = {
          .read_slot = kNoSlot, .write_slot = resources_[0].scratch, .pages = {&page, 1}};
      std::vector runs(2, empty);
      runs[1].phase = Phase::kPrefill;
      if (const Network* network = NetworkOf(options.programs[model]);
          network != nullptr && network->vocabulary) {
        static constexpr int32_t kFirstId[] = {0};
        runs[0].num_tokens = 1;
        runs[0].ids = kFirstId;
        runs[0].readout = Readout::kNone;
        runs[0].draws = {.count = 1, .output = reinterpret_cast<ScoredToken*>(staging_.get())};
      }
      for (const TokenRun& run : runs) {
        Start(0, BatchJob{.model = model, .runs = {run}});
        std::optional<absl::StatusOr<JobTimes>> outcome;
        while (!(outcome = Poll(0))) std::this_thread::yield();
        ABSL_RETURN_IF_ERROR(outcome->status());
      }
    }
    return absl::OkStatus();
  }

  std::string DescribeDevice() const override {
    return absl::StrFormat("cuda:%d (%s)", device_, name_);
  }

  std::optional<int64_t> DeviceBytesInUse() const override {
    size_t free = 0;
    size_t total = 0;
    if (cudaSetDevice(device_) != cudaSuccess || cudaMemGetInfo(&free, &total) != cudaSuccess)
      return std::nullopt;
    return total - free;
  }

  std::string DescribeKernel(int model, Phase phase) const override {
    if (models_[model].bound.recurrences.empty()) return "no recurrence";
    if (phase == Phase::kDecode || !HasChunkScan(SpecOf(model), gpu_))
      return "fused token by token";
    return ShortestUnsliced(model) ? "tensor-core chunk scan, split in time"
                                   : "tensor-core chunk scan";
  }

  std::optional<int64_t> ShortestUnsliced(int model) const override {
    if (models_[model].network || !SplitsTime(SpecOf(model), gpu_)) return std::nullopt;
    return cuda::ShortestSplit(SpecOf(model));
  }

  std::span<std::byte> staging() const override { return {staging_.get(), staging_bytes_}; }

  DeviceMemory* device_memory() const override { return device_memory_.get(); }

  // A stream callback takes longer to arrive than a small batch takes to run.
  bool WakeOnCompletion(std::function<void()> /*wake*/) override { return false; }

  void Start(int lane, Job job) override {
    cuda::Lane* previous = nullptr;
    if (const auto* batch = std::get_if<BatchJob>(&job); batch != nullptr && batch->after_lane) {
      previous = &lanes_[*batch->after_lane];
      resources_[*batch->after_lane].followed = true;
    }
    lanes_[lane].Start(
        std::visit([&](auto& kind) { return Plan(resources_[lane], std::move(kind)); }, job),
        previous);
  }

  // A request that arrives after the next batch has started must wait for that one too. So it
  // starts as late as leaves time to plan and launch it, even if this one is a little quicker than
  // the last.
  bool NearsEnd(int lane) override {
    constexpr absl::Duration kTimeToLaunch = absl::Microseconds(300);
    const Model* model = resources_[lane].decoding;
    if (model == nullptr) return false;
    const std::optional<absl::Duration> elapsed = lanes_[lane].TimeComputing();
    return elapsed && *elapsed + kTimeToLaunch >= model->decode_time * 15 / 16;
  }

  std::optional<absl::StatusOr<JobTimes>> Poll(int lane) override {
    std::optional<absl::StatusOr<JobTimes>> outcome = lanes_[lane].Poll();
    if (!outcome) return std::nullopt;
    LaneResources& resources = resources_[lane];
    resources.results.Report();
    Model* const model = std::exchange(resources.decoding, nullptr);
    if (model != nullptr && outcome->ok()) model->decode_time = (*outcome)->kernel;
    if (std::exchange(resources.followed, false)) model->network->UndoSkippedRuns(planner_);
    return outcome;
  }

 private:
  struct Model {
    cuda::BoundLayout bound;
    ResultProbes probes;
    std::unique_ptr<cuda::NetworkRunner> network;  // Null for an operator.
    absl::Duration decode_time;                    // Of the network's latest batch with no prefill.
  };

  // The buffers that belong to one lane, and what its job is.
  struct LaneResources {
    Slot scratch;
    cuda::OperatorRunner operators;
    cuda::StateCopier states;
    cuda::ResultChecker results;
    Model* decoding = nullptr;  // Set if the job is a network's batch with no prefill.
    bool followed = false;      // Whether the network's next batch has started ahead.
  };

  absl::Status AddLane(const BackendOptions& options) {
    const int index = static_cast<int>(lanes_.size());
    const Slot scratch = ScratchOf(options, index);
    const int64_t scratch_bytes =
        static_cast<int64_t>(ScratchOf(options, index + 1)) - static_cast<int64_t>(scratch);
    const auto device_staging = device_memory_ ? device_memory_->staging() : std::span<std::byte>();
    LaneResources& resources =
        resources_.emplace_back(scratch, cuda::OperatorRunner(pool_.get(), scratch, device_staging),
                                cuda::StateCopier(gpu_, pool_.get(), scratch, scratch_bytes),
                                cuda::ResultChecker(staging()));
    if (HasOperators(options)) {
      ABSL_RETURN_IF_ERROR(resources.operators.Allocate(options));
    }
    ABSL_RETURN_IF_ERROR(resources.states.Allocate(options));
    ABSL_RETURN_IF_ERROR(resources.results.Allocate(options));
    ABSL_ASSIGN_OR_RETURN(cuda::Lane lane, cuda::Lane::Make(device_));
    lanes_.push_back(std::move(lane));
    return absl::OkStatus();
  }

  absl::Status AddModel(const BackendOptions& options, const Program& program) {
    const int index = static_cast<int>(models_.size());
    Model& model = models_.emplace_back(cuda::BoundLayout{StateLayout(program)},
                                        ResultProbes(program, pool_.get()));
    if (const auto* op = std::get_if<Operator>(&program)) {
      ABSL_ASSIGN_OR_RETURN(model.bound.recurrences.emplace_back(), parameters_.Add(*op));
      return absl::OkStatus();
    }
    model.network = std::make_unique<cuda::NetworkRunner>(
        std::get<std::shared_ptr<const Network>>(program), options, gpu_, pool_.get());
    return model.network->Load(options, model.bound,
                               [&](int64_t bytes) { options.on_loaded(index, bytes); });
  }

  const OperatorSpec& SpecOf(int model) const {
    return models_[model].bound.recurrences.front().spec;
  }

  cuda::Work Plan(LaneResources& resources, BatchJob job) {
    Model& model = models_[job.model];
    cuda::Work work;
    if (model.network) {
      if (std::ranges::count(job.runs, Phase::kPrefill, &TokenRun::phase) == 0) {
        resources.decoding = &model;
      }
      resources.results.Plan(model.probes, job.runs);
      work = model.network->Advance(std::move(job), planner_, resources.scratch);
      if (network_turnstile_) network_turnstile_->AddTo(work);
    } else {
      const OperatorView& op = model.bound.recurrences.front();
      work = resources.operators.Advance(op, job,
                                         cuda::BatchPlan(op.spec, gpu_, job.runs.front().phase,
                                                         planner_.PlanRuns(job.model, job.runs)));
      resources.results.Plan(model.probes, job.runs, resources.operators.downloads());
    }
    resources.results.AddTo(work);
    return work;
  }

  cuda::Work Plan(LaneResources& resources, ExportJob job) {
    const cuda::BoundLayout& bound = models_[job.model].bound;
    return resources.states.Export(bound, std::move(job), planner_);
  }

  cuda::Work Plan(LaneResources& resources, ImportJob job) {
    const cuda::BoundLayout& bound = models_[job.model].bound;
    return resources.states.Import(bound, std::move(job), planner_);
  }

  cuda::Work Plan(LaneResources& resources, ForkJob job) {
    const cuda::BoundLayout& bound = models_[job.model].bound;
    return resources.states.Fork(bound, std::move(job), planner_);
  }

  const int device_;
  const std::string name_;
  const cuda::Gpu gpu_;
  const size_t staging_bytes_;
  JournalPlanner planner_;
  cuda::DeviceArray<float> pool_;
  cuda::PinnedArray<std::byte> staging_;
  std::unique_ptr<DeviceMemory> device_memory_;
  cuda::Weights parameters_;
  std::vector<Model> models_;
  std::optional<cuda::Turnstile> network_turnstile_;
  std::vector<LaneResources> resources_;
  std::vector<cuda::Lane> lanes_;
};

}  // namespace

int64_t CudaWeightBytes(const Network& network) { return cuda::DeviceWeightBytes(network); }

int64_t CudaBytesBeyondPool(const BackendOptions& options) {
  int64_t bytes = static_cast<int64_t>(ScratchOf(options, options.lanes)) -
                  static_cast<int64_t>(ScratchOf(options, 0));
  bytes += options.device_staging_bytes;
  if (HasOperators(options)) bytes += options.lanes * options.max_batch_bytes;
  for (const Program& program : options.programs) {
    if (const Network* network = NetworkOf(program))
      bytes += cuda::NetworkRunner::MostBytes(*network, options);
  }
  return bytes;
}

absl::StatusOr<int64_t> ProbeCudaDevice(int device) {
  ABSL_RETURN_IF_ERROR(OpenDevice(device).status());
  size_t free = 0;
  size_t total = 0;
  ABSL_RETURN_IF_ERROR(Check(cudaMemGetInfo(&free, &total), "measure the GPU's memory"));
  return static_cast<int64_t>(free);
}

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int device,
                                                         const BackendOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const cudaDeviceProp properties, OpenDevice(device));
  auto backend = std::make_unique<CudaBackend>(device, properties, options);
  ABSL_RETURN_IF_ERROR(backend->Allocate(options));
  ABSL_RETURN_IF_ERROR(backend->WarmUp(options));
  return backend;
}

}  // namespace rondo
