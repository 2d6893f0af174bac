#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/network/launch.h"
#include "kernels/cuda/network/predict.h"
#include "kernels/network.h"
#include "server/backend/backend.h"
#include "server/backend/cuda/gemm.h"
#include "server/backend/cuda/handles.h"
#include "server/backend/cuda/mirror.h"
#include "server/backend/cuda/rule_buffer.h"
#include "server/backend/predictions.h"

namespace rondo::cuda {

// The output that precedes a segment's tokens, or null for zeros. `kept_outputs` is the pool, with
// the last output's offset in a slot added.
const float* KeptOutput(float* kept_outputs, const Segment& segment, int hidden_size);

// A language model's way from hidden states to a batch's readouts and draws. It takes a fixed
// number at a time, so that its logits do not grow with the batch.
class Head {
 public:
  static constexpr int kUploads = 2;  // The most that Plan returns.

  // Where a batch lies on the device.
  struct Sources {
    const std::byte* weight;  // The vocabulary's head.
    float* kept_outputs;      // As for KeptOutput.
    const int32_t* ids;       // Of the batch's tokens.
  };

  Head(const Network& network, const Sources& sources);

  static int64_t BufferBytes(const Network& network);
  absl::Status Allocate(const BackendOptions& options);

  // Takes a batch's runs, those that only draw included, and a segment for each. Returns the copies
  // that must precede what it enqueues.
  std::vector<Transfer> Plan(std::span<const TokenRun> runs, std::span<const Segment> segments);

  // Whether the planned batch has draws with rules. Enqueueing it then copies long lists and waits
  // for masks, so the thread that starts jobs must not do it.
  bool waits() const { return !draws_.empty(); }

  // The first comes before the stages, which overwrite the slots' kept outputs.
  absl::Status EnqueueBefore(const Rows& rows, Gemm& gemm, Queue queue);
  absl::Status EnqueueAfter(const Rows& rows, Gemm& gemm, Queue queue);

 private:
  static constexpr int kAtOnce = 256;

  struct List {
    Mirror<Prediction> predictions;
    std::vector<RuledDraw> rules;  // One for each.
  };

  int64_t num_summaries() const { return int64_t{kAtOnce} * LogitSummary::CountFor(vocabulary_); }

  void Add(const TokenRun& run, const Segment& segment, const PredictionRequest& request);
  absl::Status Enqueue(const List& list, const Rows& rows, Gemm& gemm, Queue queue);
  absl::Status Summarize(const Rows& hidden, const PredictArguments& arguments, Gemm& gemm,
                         Queue queue) const;
  absl::Status PredictWithRules(PredictArguments arguments, std::span<const RuledDraw> draws,
                                Queue queue);

  Sources sources_;
  Columns output_;
  int vocabulary_;
  float scale_;
  Rows hidden_;
  Rows logits_;
  DeviceArray<std::byte> memory_;
  DeviceArray<LogitSummary> summaries_;
  RuleBuffer rule_buffer_;

  // The batch in flight.
  List before_;
  List after_;
  std::deque<Draws> draws_;  // Copies of those that have rules, since the runs do not last.
};

}  // namespace rondo::cuda
