#include "server/backend/cuda/batch_plan.h"

#include <algorithm>
#include <functional>

namespace rondo::cuda {

BatchPlan::BatchPlan(const OperatorSpec& spec, const Gpu& gpu, Phase phase,
                     std::span<const TokenRun> runs, JournalPlanner& planner)
    : gpu_(gpu),
      chunk_scan_(phase == Phase::kPrefill && HasChunkScan(spec, gpu)),
      num_runs_(static_cast<int>(runs.size())) {
  segments_.reserve(runs.size());
  for (const TokenRun& run : runs) {
    segments_.push_back(planner.PlanRun(spec, phase, run));
    segments_.back().first_token = num_tokens_;
    num_tokens_ += run.num_tokens;
    longest_run_ = std::max(longest_run_, run.num_tokens);
  }
  if (phase == Phase::kPrefill) std::ranges::sort(segments_, std::greater(), &Segment::num_tokens);
  if (!chunk_scan_) return;

  // A chunk scan reads plain checkpoints. Settling into the write slot spares the read slot, which
  // stays the session's if the append is cancelled.
  for (int i = 0; i < num_runs_; ++i) {
    if (segments_[i].journal_length == 0) continue;
    Segment settle = segments_[i];
    settle.num_tokens = 0;
    segments_[i].read_slot = settle.write_slot;
    segments_[i].journal_length = 0;
    segments_.push_back(settle);
  }
}

cudaError_t BatchPlan::Launch(const OperatorView& op, const Memory& memory,
                              cudaStream_t stream) const {
  const Batch batch = {.op = op,
                       .segments = memory.segments,
                       .num_segments = num_runs_,
                       .num_tokens = num_tokens_,
                       .longest_segment = longest_run_,
                       .pool = memory.pool,
                       .input = memory.input,
                       .output = memory.output};
  if (!chunk_scan_) return LaunchRecurrent(batch, stream);

  Batch settling = batch;
  settling.segments += num_runs_;
  settling.num_segments = static_cast<int>(segments_.size()) - num_runs_;
  if (settling.num_segments > 0) {
    const cudaError_t error = LaunchRecurrent(settling, stream);
    if (error != cudaSuccess) return error;
  }
  return LaunchChunkScan(batch, gpu_, stream);
}

}  // namespace rondo::cuda
