#include "server/backend/cuda/operator_runner.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"

namespace rondo::cuda {
namespace {

constexpr uintptr_t kBatchAlignment = 128;  // See Batch.

// Decode's copies are many and small, so a kernel makes them. Prefill's are left to the copy
// engines, which take no multiprocessor from other lanes.
Work::Step Copy(Phase phase, std::span<const Transfer> transfers) {
  return [=](cudaStream_t stream) -> absl::Status {
    if (phase == Phase::kDecode) return Check(LaunchTransfers(transfers, stream), "copy tokens");
    for (const auto& [to, from, bytes] : transfers) {
      ABSL_RETURN_IF_ERROR(
          Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy tokens"));
    }
    return absl::OkStatus();
  };
}

}  // namespace

absl::Status OperatorRunner::Allocate(const BackendOptions& options) {
  const int64_t runs = options.max_batch_runs;
  ABSL_ASSIGN_OR_RETURN(transfers_, AllocatePinned<Transfer>(2 * runs + 1, "a lane"));
  ABSL_ASSIGN_OR_RETURN(tokens_,
                        AllocateDevice<std::byte>(options.max_batch_bytes, "a lane's batch"));
  return segments_.Allocate(runs * BatchPlan::kSegmentsPerRun, "a lane");
}

bool OperatorRunner::CanRunInPlace(const OperatorView& op, std::span<const TokenRun> runs) const {
  const auto address = [](const std::byte* data) { return reinterpret_cast<uintptr_t>(data); };
  const auto gap_between = [&](const TokenRun& run, const TokenRun& next) {
    return next.input != run.input + run.num_tokens * op.record.input_bytes ||
           next.output != run.output + run.num_tokens * op.record.output_bytes;
  };
  const TokenRun& first = runs.front();
  return address(first.input) - address(device_staging_.data()) < device_staging_.size() &&
         address(first.input) % kBatchAlignment == 0 &&
         address(first.output) % kBatchAlignment == 0 &&
         std::ranges::adjacent_find(runs, gap_between) == runs.end();
}

Work OperatorRunner::Advance(const OperatorView& op, const BatchJob& job, BatchPlan plan) {
  const auto compute = [&op, &plan](const BatchPlan::Memory& memory) -> Work::Step {
    return [&op, memory, plan = std::move(plan)](cudaStream_t stream) {
      return Check(plan.Launch(op, memory, stream), "launch a kernel");
    };
  };
  downloads_ = {};
  // A lone token is read and written in pinned host memory, which is quicker than launching two
  // copies. Its segment travels among the kernel's arguments.
  const TokenRun& first = job.runs.front();
  if (job.runs.size() == 1 && first.num_tokens == 1 && first.phase == Phase::kDecode) {
    return {.priority = Priority::kHigh,
            .compute = compute({.pool = pool_, .input = first.input, .output = first.output})};
  }

  const size_t runs = job.runs.size();
  const std::span uploads(transfers_.get(), runs + 1);
  const std::span downloads(&transfers_[runs + 1], runs);
  segments_.Clear();
  segments_.Add(plan.segments());
  uploads[runs] = segments_.Upload();

  if (first.phase == Phase::kDecode && CanRunInPlace(op, job.runs)) {
    return {.priority = Priority::kHigh,
            .upload = Copy(Phase::kDecode, uploads.last(1)),
            .compute = compute({.segments = segments_.device(),
                                .pool = pool_,
                                .input = first.input,
                                .output = first.output})};
  }

  std::byte* next = tokens_.get();
  for (size_t i = 0; i < runs; ++i) {
    uploads[i] = {next, job.runs[i].input, job.runs[i].num_tokens * op.record.input_bytes};
    next += uploads[i].bytes;
  }
  const BatchPlan::Memory memory = {.segments = segments_.device(),
                                    .pool = pool_,
                                    .input = tokens_.get(),
                                    .output = next,
                                    .workspace = workspace_};
  for (size_t i = 0; i < runs; ++i) {
    downloads[i] = {job.runs[i].output, next, job.runs[i].num_tokens * op.record.output_bytes};
    next += downloads[i].bytes;
  }
  downloads_ = downloads;

  const Phase phase = first.phase;
  return {.priority = phase == Phase::kDecode ? Priority::kHigh : Priority::kLow,
          .upload = Copy(phase, uploads),
          .compute = compute(memory),
          .download = Copy(phase, downloads)};
}

}  // namespace rondo::cuda
