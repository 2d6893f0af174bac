#include "server/backend/cpu/cpu_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <functional>
#include <mutex>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/range_check.h"
#include "kernels/cpu/vectors.h"
#include "kernels/operator_view.h"
#include "server/backend/cpu/runner.h"
#include "server/backend/cpu/workers.h"
#include "server/backend/journal_planner.h"
#include "server/backend/result_probes.h"
#include "server/backend/state_layout.h"
#include "server/backend/window_plan.h"
#include "server/base/task_pool.h"

namespace rondo {
namespace {

struct Unmap {
  size_t size;
  void operator()(std::byte* data) const { munmap(data, size); }
};
using Mapping = std::unique_ptr<std::byte[], Unmap>;

absl::StatusOr<Mapping> Map(int64_t bytes, std::string_view purpose) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    return absl::ErrnoToStatus(errno,
                               absl::StrFormat("cannot map %d bytes for %s", bytes, purpose));
  }
  return Mapping(static_cast<std::byte*>(data), Unmap(bytes));
}

// Jobs run one at a time, so one scratch slot serves them all: an export flushes a journal into it,
// and a batch keeps the scratch pages of its WindowPlan there.
int64_t PoolBytesWithScratch(const BackendOptions& options) {
  int64_t bytes = 0;
  for (const Program& program : options.programs) {
    bytes = std::max(bytes, WindowPlan::ScratchBytes(StateLayout(program).ring(), options));
  }
  return static_cast<int64_t>(ScratchSlot(options, 1, bytes));
}

// Calls visit(tokens, offset, head) for each head of each token in the sliding windows. `offset` is
// its place in the pool, or kNoToken, and `head` points to its fp32 values in the canonical state.
void ForEachRingHead(const StateLayout& layout, const StateTransfer& transfer, auto visit) {
  for (const auto& [tokens, in_state] :
       layout.RingCopies(transfer.draft_tokens, transfer.slot, transfer.position)) {
    for (int64_t row = 0; row < tokens.tokens * tokens.heads; ++row) {
      visit(tokens, tokens.OffsetOf(row / tokens.heads, static_cast<int>(row % tokens.heads)),
            transfer.state + (in_state + row * tokens.head_dim) * sizeof(float));
    }
  }
}

// One thread takes the lanes' jobs in turn, and spreads each batch over the workers.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const BackendOptions& options, int threads, Mapping pool, Mapping staging)
      : pool_(std::move(pool)),
        staging_(std::move(staging)),
        scratch_(ScratchSlot(options, 0)),
        planner_(options),
        workers_(threads),
        outcomes_(options.lanes) {
    for (const Program& program : options.programs) {
      const int model = static_cast<int>(models_.size());
      models_.push_back({StateLayout(program), ResultProbes(program, this->pool()),
                         MakeRunner(program, this->pool(), scratch_, workers_,
                                    [&](int64_t bytes) { options.on_loaded(model, bytes); })});
    }
  }

  std::string DescribeDevice() const override {
    return absl::StrFormat("cpu (%s, %d threads)", cpu::InstructionSet(), workers_.count());
  }

  std::string DescribeKernel(int /*model*/, Phase /*phase*/) const override {
    return "token by token";
  }

  std::span<std::byte> staging() const override {
    return {staging_.get(), staging_.get_deleter().size};
  }

  bool WakeOnCompletion(std::function<void()> wake) override {
    wake_ = std::move(wake);
    return true;
  }

  void Start(int lane, Job job) override {
    Action action = std::visit([this](auto& kind) { return Plan(std::move(kind)); }, job);
    job_thread_.Post([this, lane, action = std::move(action)] { RunJob(lane, action); });
  }

  std::optional<absl::StatusOr<JobTimes>> Poll(int lane) override {
    const std::lock_guard lock(mutex_);
    return std::exchange(outcomes_[lane], std::nullopt);
  }

 private:
  using Action = std::function<void()>;

  struct LoadedModel {
    StateLayout layout;
    ResultProbes probes;
    std::unique_ptr<Runner> runner;
  };

  Action Plan(BatchJob job) {
    std::vector<Segment> segments;
    segments.reserve(job.runs.size());
    for (const TokenRun& run : job.runs) {
      segments.push_back(planner_.PlanRun(job.model, run));
    }
    return [this, job = std::move(job), segments = std::move(segments)] {
      CopyPages(job.model, job.copies);
      models_[job.model].runner->Run(segments, job.runs);
      CheckResults(job);
    };
  }

  void CheckResults(const BatchJob& job) const {
    std::vector<Probe> probes;
    for (const TokenRun& run : job.runs) models_[job.model].probes.Add(run, run.output, probes);
    for (const auto& [data, bytes, dtype, not_finite] : probes) {
      if (!cpu::AllFinite(dtype, std::span(data, bytes))) *not_finite = true;
    }
  }

  Action Plan(ExportJob job) {
    std::vector<Segment> segments;
    segments.reserve(job.states.size());
    for (const StateTransfer& transfer : job.states) {
      segments.push_back(planner_.PlanExport(transfer, scratch_));
    }
    return [this, job = std::move(job), segments = std::move(segments)] {
      for (size_t i = 0; i < segments.size(); ++i) Export(job.model, job.states[i], segments[i]);
      for (const auto& [page, host] : job.pages) std::ranges::copy(BytesOf(job.model, page), host);
    };
  }

  Action Plan(ImportJob job) {
    for (const StateTransfer& transfer : job.states) planner_.PlanImport(job.model, transfer);
    return [this, job = std::move(job)] {
      for (const StateTransfer& transfer : job.states) Import(job.model, transfer);
      for (const auto& [page, host] : job.pages) {
        const std::span<std::byte> bytes = BytesOf(job.model, page);
        std::copy_n(host, bytes.size(), bytes.begin());
      }
    };
  }

  Action Plan(ForkJob job) {
    planner_.NoteFork(job);
    return [this, job = std::move(job)] {
      std::copy_n(StateIn(pool(), job.from), models_[job.model].layout.slot_bytes() / sizeof(float),
                  StateIn(pool(), job.to));
      CopyPages(job.model, job.copies);
    };
  }

  std::span<std::byte> BytesOf(int model, Page page) const {
    return {pool_.get() + static_cast<int64_t>(page),
            static_cast<size_t>(models_[model].layout.page_bytes())};
  }

  void CopyPages(int model, std::span<const PageCopy> copies) const {
    for (const auto& [from, to] : copies) {
      std::ranges::copy(BytesOf(model, from), BytesOf(model, to).begin());
    }
  }

  void Export(int model, const StateTransfer& transfer, const Segment& flush) {
    models_[model].runner->Run({flush}, {TokenRun{}});
    for (const StateCopy& piece : models_[model].layout.Copies(transfer.draft_tokens, flush)) {
      const float* slot = StateIn(pool(), piece.is_base_state ? scratch_ : transfer.slot);
      for (int64_t row = 0; row < piece.rows; ++row) {
        std::memcpy(transfer.state + (piece.in_state + row * piece.columns) * sizeof(float),
                    slot + piece.in_slot + row * piece.pitch, piece.columns * sizeof(float));
      }
    }
    ForEachRingHead(models_[model].layout, transfer,
                    [&](const RingTokens& tokens, int64_t offset, std::byte* head) {
                      if (offset == RingTokens::kNoToken) {
                        std::memset(head, 0, tokens.head_dim * sizeof(float));
                      } else {
                        ConvertElements(tokens.dtype, &pool_[offset], DType::kFp32, head,
                                        tokens.head_dim);
                      }
                    });
  }

  void Import(int model, const StateTransfer& transfer) {
    float* slot = StateIn(pool(), transfer.slot);
    std::fill_n(slot, models_[model].layout.slot_bytes() / sizeof(float), 0);
    for (const StateCopy& piece : models_[model].layout.Copies(transfer.draft_tokens, Segment{})) {
      for (int64_t row = 0; row < piece.rows; ++row) {
        std::memcpy(slot + piece.in_slot + row * piece.pitch,
                    transfer.state + (piece.in_state + row * piece.columns) * sizeof(float),
                    piece.columns * sizeof(float));
      }
    }
    ForEachRingHead(models_[model].layout, transfer,
                    [&](const RingTokens& tokens, int64_t offset, const std::byte* head) {
                      if (offset == RingTokens::kNoToken) return;
                      ConvertElements(DType::kFp32, head, tokens.dtype, &pool_[offset],
                                      tokens.head_dim);
                    });
  }

  float* pool() const { return reinterpret_cast<float*>(pool_.get()); }

  void RunJob(int lane, const Action& action) {
    const absl::Time start = absl::Now();
    action();
    const JobTimes times = {.kernel = absl::Now() - start};
    {
      const std::lock_guard lock(mutex_);
      outcomes_[lane] = times;
    }
    if (wake_) wake_();
  }

  const Mapping pool_;
  const Mapping staging_;
  const Slot scratch_;
  std::function<void()> wake_;
  JournalPlanner planner_;

  // Only the job thread uses these.
  Workers workers_;
  std::vector<LoadedModel> models_;

  std::mutex mutex_;
  std::vector<std::optional<JobTimes>> outcomes_;

  TaskPool job_thread_{"rondo-cpu", 1};  // Last, so that it ends before anything that it uses.
};

}  // namespace

int64_t CpuWeightBytes(const Network& network) {
  int64_t bytes = 0;
  for (const Matrix* matrix : MatricesOf(network)) {
    bytes += cpu::PackedMatrix::BytesFor(*matrix, network.dtype);
  }
  return bytes;
}

absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const BackendOptions& options,
                                                        int threads) {
  absl::StatusOr<Mapping> pool = Map(PoolBytesWithScratch(options), "the state pool");
  if (!pool.ok()) return pool.status();
  // Every decode reads whole states, and small pages would miss the TLB. It is only advice.
  madvise(pool->get(), pool->get_deleter().size, MADV_HUGEPAGE);
  absl::StatusOr<Mapping> staging = Map(options.staging_bytes, "staging");
  if (!staging.ok()) return staging.status();
  return std::make_unique<CpuBackend>(options, threads, *std::move(pool), *std::move(staging));
}

}  // namespace rondo
