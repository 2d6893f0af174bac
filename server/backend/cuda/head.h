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

// The last hidden state before a segment's tokens, which its slot keeps, or null for zeros.
// `kept_outputs` is the pool, plus that state's offset within a slot.
const float* KeptOutput(float* kept_outputs, const Segment& segment, int hidden_size);

// A language model's head (lm_head) and sampler, which turn hidden states into a batch's readouts
// and draws. It takes up to kMaxRows predictions at a time, so that its logits do not grow with the
// batch.
class Head {
 public:
  static constexpr int kUploads = 2;  // The most that Plan returns.

  // Device addresses, which stay the same for every batch.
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
  bool blocks_when_enqueued() const { return !draws_.empty(); }

  // Predictions from the slots' kept outputs go before the stages, which overwrite those.
  // Predictions from the batch's own rows go after them.
  absl::Status EnqueueBefore(const Rows& rows, Gemm& gemm, Queue queue);
  absl::Status EnqueueAfter(const Rows& rows, Gemm& gemm, Queue queue);

 private:
  static constexpr int kMaxRows = 256;

  struct PredictionList {
    Mirror<Prediction> predictions;
    std::vector<RuledDraw> rules;  // One for each.
  };

  int64_t num_summaries() const { return int64_t{kMaxRows} * LogitSummary::CountFor(vocabulary_); }

  void Add(const TokenRun& run, const Segment& segment, const PredictionRequest& request);
  absl::Status Enqueue(const PredictionList& list, const Rows& rows, Gemm& gemm, Queue queue);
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
  PredictionList before_;
  PredictionList after_;
  // Copies of the draws that have rules, since the runs are gone when the batch is enqueued.
  std::deque<Draws> draws_;
};

}  // namespace rondo::cuda
