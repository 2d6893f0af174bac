#include "server/backend/cuda/batch_plan.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "kernels/cuda/chunk/split.h"
#include "server/backend/journal_planner.h"

namespace rondo::cuda {

BatchPlan::BatchPlan(const OperatorSpec& spec, const Gpu& gpu, Phase phase,
                     std::vector<Segment> segments, std::span<const TokenRun> runs)
    : gpu_(gpu),
      chunk_scan_(phase == Phase::kPrefill && HasChunkScan(spec, gpu)),
      num_runs_(static_cast<int>(segments.size())),
      num_tokens_(segments.back().first_token + segments.back().num_tokens),
      segments_(std::move(segments)) {
  if (!chunk_scan_) CutIntoRounds(runs);
  // A split in time would give the checkpoints other bits than a shorter run has.
  if (std::ranges::any_of(runs, [](const TokenRun& run) { return !run.checkpoints.empty(); })) {
    ForceSpans(1);
  }
  // Blocks start in order, and the launch ends with the last of them, so those should be quick.
  if (phase == Phase::kPrefill) {
    std::ranges::sort(std::span(segments_).first(num_runs_), std::greater(), &Segment::num_tokens);
  } else {
    // Only the last few are sorted. Sorting all would bunch together those that rewrite their
    // states, and memory is quicker when writes are spread among reads.
    const std::span tail = std::span(segments_).last(std::min(num_runs_, kJournalSteps));
    std::ranges::sort(tail, std::greater(), &Segment::journal_length);
  }
  if (!chunk_scan_) return;

  // A chunk scan cannot replay a journal, so an earlier launch applies it and writes the result to
  // the write slot. The read slot must not change, because the session returns to it if the append
  // is cancelled.
  for (int i = 0; i < num_runs_; ++i) {
    if (segments_[i].journal_length == 0) continue;
    Segment flush = segments_[i];
    flush.num_tokens = 0;
    segments_[i].read_slot = flush.write_slot;
    segments_[i].journal_length = 0;
    segments_.push_back(flush);
  }
}

BatchPlan BatchPlan::ForGraph(const OperatorSpec& spec, const Gpu& gpu, int tokens,
                              bool has_journal) {
  BatchPlan plan(spec, gpu, Phase::kPrefill,
                 {{.num_tokens = tokens, .journal_length = static_cast<int16_t>(has_journal)}});
  plan.ForceSpans(1);
  plan.for_graph_ = true;
  return plan;
}

// The token-by-token kernel writes one slot for each segment. So a run is cut at its checkpoints,
// which changes no bit, and launch (round) i has piece i of every run.
void BatchPlan::CutIntoRounds(std::span<const TokenRun> runs) {
  std::vector<std::vector<Segment>> rounds;
  for (size_t i = 0; i < runs.size(); ++i) {
    const std::vector<Segment> pieces = CutAtCheckpoints(segments_[i], runs[i].checkpoints);
    segments_[i] = pieces.front();
    rounds.resize(std::max(rounds.size(), pieces.size() - 1));
    for (size_t piece = 1; piece < pieces.size(); ++piece) {
      rounds[piece - 1].push_back(pieces[piece]);
    }
  }
  for (const std::vector<Segment>& round : rounds) {
    segments_.insert(segments_.end(), round.begin(), round.end());
    later_rounds_.push_back(static_cast<int>(round.size()));
  }
}

cudaError_t BatchPlan::Launch(const OperatorView& op, const Memory& memory,
                              cudaStream_t stream) const {
  const auto batch_of = [&](int first, int count) {
    Batch batch = {
        .gpu = gpu_,
        .op = op,
        .segments = memory.segments + first,
        .num_segments = count,
        .num_tokens = num_tokens_,
        .longest_segment =
            std::ranges::max(segments().subspan(first, count), {}, &Segment::num_tokens).num_tokens,
        .pool = memory.pool,
        .input = memory.input,
        .output = memory.output,
        .workspace = memory.workspace,
        .overlaps = memory.overlaps && chunk_scan_ && first < num_runs_,
        .checkpoints = memory.checkpoints};
    batch.num_copied = for_graph_ ? 0 : std::min<int>(count, batch.copied_segments.size());
    std::copy_n(&segments_[first], batch.num_copied, batch.copied_segments.begin());
    return batch;
  };
  if (!chunk_scan_) {
    cudaError_t error = LaunchRecurrent(batch_of(0, num_runs_), stream);
    for (int first = num_runs_; const int count : later_rounds_) {
      if (error == cudaSuccess) error = LaunchRecurrent(batch_of(first, count), stream);
      first += count;
    }
    return error;
  }

  if (const int flushing = static_cast<int>(segments_.size()) - num_runs_; flushing > 0) {
    const cudaError_t error = LaunchRecurrent(batch_of(num_runs_, flushing), stream);
    if (error != cudaSuccess) return error;
  }
  // A split segment fills the GPU by itself. They are the longest, so they come first.
  for (int i = 0; i < num_runs_; ++i) {
    const int spans = forced_spans_.value_or(ChooseSpans(op.spec, gpu_, segments_[i].num_tokens));
    if (spans == 1) return LaunchChunkScan(batch_of(i, num_runs_ - i), memory.norm, stream);
    const cudaError_t error = LaunchSplitChunkScan(batch_of(i, 1), memory.norm, spans, stream);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

}  // namespace rondo::cuda
