#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/network/feed.h"
#include "server/backend/backend.h"
#include "server/backend/cuda/batch_plan.h"
#include "server/backend/cuda/checkpoint_table.h"
#include "server/backend/cuda/gemm.h"
#include "server/backend/cuda/graph_cache.h"
#include "server/backend/cuda/guesser.h"
#include "server/backend/cuda/head.h"
#include "server/backend/cuda/lane.h"
#include "server/backend/cuda/mirror.h"
#include "server/backend/cuda/page_tables.h"
#include "server/backend/cuda/stages.h"
#include "server/backend/journal_planner.h"

namespace rondo::cuda {

// Runs one network's batches, one at a time, on any lane. A batch goes
//
//   copy in → kept states' predictions → guesses → the stages → rows' predictions → copy out
//
// The stages are a CUDA graph if the batch has no prefill, or nothing but one short prefill. A
// graph's sizes are rounded up, and the padding is segments that touch no slot and rows that no
// segment reads.
class NetworkRunner {
 public:
  NetworkRunner(std::shared_ptr<const Network> network, const BackendOptions& options,
                const Gpu& gpu, float* pool);

  // An upper bound on the device memory that it needs, weights included.
  static int64_t MostBytes(const Network& network, const BackendOptions& options);

  // Also fills in bound.recurrences.
  absl::Status Load(const BackendOptions& options, BoundLayout& bound,
                    const Weights::Progress& progress);

  // Builds the graphs of plain decodes, of a few sessions' drafts and of short prefills at
  // start-up, so that no client waits for them.
  absl::Status CaptureUsualGraphs();

  // `workspace` is that of the lane that will run the work. This overwrites the previous batch's
  // plan, so that batch must have been enqueued, and its upload must be over.
  Work Advance(BatchJob job, JournalPlanner& planner, Slot workspace);

  // For a batch that runs ahead, once the previous one has ended: tells the planner of the runs
  // that the device leaves out, since no token could be drawn for them.
  void UndoSkippedRuns(JournalPlanner& planner) const;

 private:
  using GraphSize = GraphCache::Size;

  GraphSize SizeFor(int runs, int tokens) const;
  int MostGraphPrefillRows() const;
  bool HasGraph() const;
  void PlanSegments(std::span<const TokenRun> runs, std::span<const Segment> segments,
                    int num_decodes);
  void PlanInputs(const TokenRun& run, const Segment& segment);
  void PlanOutputs(const TokenRun& run, const Segment& segment);

  absl::Status CopyIn(std::span<const PageCopy> copies, cudaStream_t stream);
  absl::Status Compute(cudaStream_t stream);
  absl::Status ComputeStages(cudaStream_t stream);
  absl::Status EnqueueStages(Pass pass, bool state_only = false);
  absl::Status EnqueueDecode(GraphSize size, cudaStream_t stream);
  absl::Status EnqueueShortPrefill(GraphSize size, cudaStream_t stream);
  Pass MakePass(int rows, cudaStream_t stream);

  const std::shared_ptr<const Network> network_;
  const int max_runs_;
  const int max_tokens_;
  const Gpu gpu_;
  float* const pool_;

  Weights weights_;
  std::vector<BoundStage> stages_;
  std::optional<OperatorSpec> recurrence_;
  int64_t page_bytes_ = 0;
  WindowRing ring_;
  const std::byte* embedding_ = nullptr;
  std::optional<Head> head_;
  std::optional<Guesser> guesser_;
  Gemm gemm_;
  Fusion fusion_;
  GraphCache decode_graphs_;
  GraphCache prefill_graphs_;  // A size with two segments flushes the session's journal first.

  DeviceArray<std::byte> activations_;
  Rows rows_ = {};
  DeviceArray<float> residual_;

  // The latest batch. Its decode tokens come first.
  int tokens_ = 0;  // Rounded up. 0 if its runs only draw.
  bool state_only_ = false;
  Mirror<Segment> segments_;
  Pass::Group decode_;
  Pass::Group prefill_;
  int decode_rows_ = 0;
  std::optional<BatchPlan> scan_;
  std::optional<GraphSize> short_prefill_;
  CheckpointTable checkpoints_;
  std::optional<PageTables> page_tables_;  // Only with attention.
  WindowPlan windows_;
  Slot workspace_ = kNoSlot;
  Mirror<int32_t> ids_;
  Mirror<FedToken> fed_;  // By run, if the batch runs ahead.
  PinnedArray<Transfer> transfers_;
  std::span<Transfer> uploads_;
  std::span<Transfer> downloads_;
};

}  // namespace rondo::cuda
