#include "server/backend/cuda/cuda_backend.h"

#include <algorithm>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/cuda/chunk/split.h"
#include "kernels/cuda/launch.h"
#include "server/backend/cuda/batch_plan.h"
#include "server/backend/cuda/handles.h"
#include "server/backend/cuda/lane.h"
#include "server/backend/journal_planner.h"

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

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, const cudaDeviceProp& properties, const BackendOptions& options)
      : device_(device),
        name_(properties.name),
        gpu_(cuda::GpuOf(properties)),
        staging_bytes_(options.staging_bytes),
        planner_(options.write_back_period) {}

  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;

  ~CudaBackend() override {
    if (cudaSetDevice(device_) == cudaSuccess) static_cast<void>(cudaDeviceSynchronize());
  }

  absl::Status Allocate(const BackendOptions& options) {
    // A lane's scratch slot is also its workspace.
    const bool scans = std::ranges::any_of(
        options.operators, [&](const Operator& op) { return HasChunkScan(op.spec, gpu_); });
    const auto scratch = [&](int lane) {
      return ScratchSlot(options, lane, scans ? cuda::kWorkspaceBytes : 0);
    };
    const auto pool_bytes = static_cast<int64_t>(scratch(options.lanes));
    ABSL_ASSIGN_OR_RETURN(
        pool_, cuda::AllocateDevice<float>(pool_bytes / sizeof(float), "the state pool"));
    ABSL_ASSIGN_OR_RETURN(staging_, cuda::AllocatePinned<std::byte>(staging_bytes_, "staging"));
    for (const Operator& op : options.operators) {
      ABSL_ASSIGN_OR_RETURN(parameters_.emplace_back(),
                            cuda::Upload<float>(PackParameters(op), "parameters"));
      operators_.push_back(ViewOf(op.spec, parameters_.back().get()));
    }
    for (int i = 0; i < options.lanes; ++i) {
      ABSL_ASSIGN_OR_RETURN(cuda::Lane lane, cuda::Lane::Make(options, pool_.get(), scratch(i)));
      lanes_.push_back(std::move(lane));
    }
    return absl::OkStatus();
  }

  // Runs every operator on no tokens, so that no client waits for a kernel to load.
  absl::Status WarmUp() {
    const TokenRun run = {.read_slot = kNoSlot, .write_slot = lanes_[0].scratch()};
    for (int op = 0; op < std::ssize(operators_); ++op) {
      for (const Phase phase : {Phase::kDecode, Phase::kPrefill}) {
        ABSL_RETURN_IF_ERROR(Enqueue(lanes_[0], BatchJob{.op = op, .phase = phase, .runs = {run}}));
        ABSL_RETURN_IF_ERROR(Check(cudaDeviceSynchronize(), "run a kernel"));
      }
    }
    return absl::OkStatus();
  }

  std::string DescribeDevice() const override {
    return absl::StrFormat("cuda:%d (%s)", device_, name_);
  }

  std::string DescribeKernel(int op, Phase phase) const override {
    const OperatorSpec& spec = operators_[op].spec;
    if (phase == Phase::kDecode || !HasChunkScan(spec, gpu_)) return "fused token by token";
    return SplitsTime(spec, gpu_) ? "tensor-core chunk scan, split in time"
                                  : "tensor-core chunk scan";
  }

  std::optional<int64_t> ShortestUnsliced(int op) const override {
    if (!SplitsTime(operators_[op].spec, gpu_)) return std::nullopt;
    return cuda::ShortestSplit(operators_[op].spec);
  }

  std::span<std::byte> staging() const override { return {staging_.get(), staging_bytes_}; }

  // A stream callback takes longer to arrive than a small batch takes to run.
  bool WakeOnCompletion(std::function<void()> /*wake*/) override { return false; }

  void Start(int lane, Job job) override {
    failure_.Update(Check(cudaSetDevice(device_), "select the GPU"));
    if (!failure_.ok()) return;
    failure_ = std::visit([&](const auto& kind) { return Enqueue(lanes_[lane], kind); }, job);
  }

  std::optional<absl::StatusOr<JobTimes>> Poll(int lane) override {
    if (failure_.ok()) return lanes_[lane].Poll();
    // Part of a job may be running. The caller is about to take its memory back.
    static_cast<void>(cudaDeviceSynchronize());
    return failure_;
  }

 private:
  absl::Status Enqueue(cuda::Lane& lane, const BatchJob& job) {
    const OperatorView& op = operators_[job.op];
    return lane.Advance(op, job, cuda::BatchPlan(op.spec, gpu_, job.phase, job.runs, planner_));
  }

  absl::Status Enqueue(cuda::Lane& lane, const ExportJob& job) {
    return lane.Export(operators_[job.op], planner_.PlanCopy(job.slot, job.rewind, lane.scratch()),
                       job.state);
  }

  absl::Status Enqueue(cuda::Lane& lane, const ImportJob& job) {
    planner_.Reset(operators_[job.op].spec, job.slot);
    return lane.Import(operators_[job.op], job.slot, job.state);
  }

  const int device_;
  const std::string name_;
  const cuda::Gpu gpu_;
  const size_t staging_bytes_;
  cuda::DeviceArray<float> pool_;
  cuda::PinnedArray<std::byte> staging_;
  std::vector<cuda::DeviceArray<float>> parameters_;
  std::vector<OperatorView> operators_;
  std::vector<cuda::Lane> lanes_;
  JournalPlanner planner_;
  absl::Status failure_;  // Of an attempt to enqueue. It stays.
};

}  // namespace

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
  ABSL_RETURN_IF_ERROR(backend->WarmUp());
  return backend;
}

}  // namespace rondo
