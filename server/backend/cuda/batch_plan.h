// Turns a batch's runs into the launches of a recurrence's kernels. The back end and the benchmarks
// share it, so the benchmarks time what is served.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cuda/launch.h"
#include "server/backend/backend.h"

namespace rondo::cuda {

class BatchPlan {
 public:
  // The most segments that a plan has for each run. It may have one more for each checkpoint.
  static constexpr int kSegmentsPerRun = 2;

  // Takes a segment for each run, in the order of their tokens. The runs themselves are needed only
  // for their checkpoints.
  BatchPlan(const OperatorSpec& spec, const Gpu& gpu, Phase phase, std::vector<Segment> segments,
            std::span<const TokenRun> runs = {});

  // A plan to capture in a CUDA graph. The graph can replay any prefill of one run of up to
  // `tokens` tokens that is not split in time, and that has a journal to flush if and only if
  // `has_journal`. So its kernels read their segments from device memory, and not from their
  // arguments.
  static BatchPlan ForGraph(const OperatorSpec& spec, const Gpu& gpu, int tokens, bool has_journal);

  // Overrides ChooseSpans.
  void ForceSpans(int spans) { forced_spans_ = spans; }

  std::span<const Segment> segments() const { return segments_; }

  // What a launch needs on the device.
  struct Memory {
    const Segment* segments;  // A copy of segments().
    float* pool;
    const std::byte* input;
    std::byte* output;
    Slot workspace;  // Of kWorkspaceBytes, if the layer HasChunkScan.
    Checkpoints checkpoints;
    bool overlaps = false;  // As in a Batch. Only a chunk scan makes use of it.
    ScanNorm norm;          // Only if the layer HasScanNorm.
  };

  cudaError_t Launch(const OperatorView& op, const Memory& memory, cudaStream_t stream) const;

 private:
  void CutIntoRounds(std::span<const TokenRun> runs);

  Gpu gpu_;
  bool chunk_scan_;
  int num_runs_;
  int num_tokens_;

  std::optional<int> forced_spans_;
  bool for_graph_ = false;
  // One for each run. With a chunk scan, one follows for each journal that must be flushed first.
  // Without, the segments of the later rounds follow: see CutIntoRounds.
  std::vector<Segment> segments_;
  std::vector<int> later_rounds_;  // How many segments each has.
};

}  // namespace rondo::cuda
