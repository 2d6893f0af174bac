#include "server/backend/cuda/guesser.h"

#include <algorithm>
#include <memory>
#include <string_view>

#include "absl/status/status_macros.h"
#include "server/backend/cuda/expert_stages.h"
#include "server/backend/cuda/head.h"

namespace rondo::cuda {
namespace {

// A run with guesses has at least two tokens.
int MostGuessedRuns(const BackendOptions& options) {
  return std::clamp(options.max_batch_tokens / 2, 1, options.max_batch_runs);
}

int64_t ActivationBytes(const Network& network, int rows) {
  return rows * RowStride(network) * SizeOf(network.dtype);
}

}  // namespace

Guesser::Guesser(const MtpHead& head, const Sources& sources, const Gpu& gpu)
    : head_(head),
      sources_(sources),
      layout_{StateLayout(std::make_shared<const Network>(head.network))},
      fusion_(head.network, gpu) {}

int64_t Guesser::BufferBytes(const MtpHead& head, const BackendOptions& options) {
  const int rows = MostGuessedRuns(options);
  return ActivationBytes(head.network, rows) + Fusion::MostBytes(rows) +
         ExpertsBinder::MostBytes(head.network, rows);
}

absl::Status Guesser::Load(const BackendOptions& options, Weights& weights,
                           const Weights::Progress& progress) {
  constexpr std::string_view kPurpose = "an MTP head's batch";
  const int rows = MostGuessedRuns(options);
  ABSL_RETURN_IF_ERROR(fusion_.Allocate(rows));
  ABSL_ASSIGN_OR_RETURN(stages_,
                        BindStages(head_.network, rows, layout_, weights, fusion_, progress));
  ABSL_ASSIGN_OR_RETURN(activations_,
                        AllocateDevice<std::byte>(ActivationBytes(head_.network, rows), kPurpose));
  ABSL_RETURN_IF_ERROR(runs_.Allocate(rows, kPurpose));
  return places_.Allocate(int64_t{rows} * kMaxDecodeTokens, kPurpose);
}

std::vector<Transfer> Guesser::Plan(std::span<const TokenRun> runs,
                                    std::span<const Segment> segments, const PageTables& tables) {
  runs_.Clear();
  places_.Clear();
  passes_ = std::ranges::max(runs, {}, &TokenRun::head_guesses).head_guesses;
  for (int pass = 0; pass < passes_; ++pass) {
    for (size_t i = 0; i < runs.size(); ++i) {
      const int count = runs[i].head_guesses;
      if (count == 0) continue;
      const Segment& segment = segments[i];
      places_.Add(pass < count ? tables.PlaceOf(segment.first_token + pass) : TokenPlace{});
      if (pass > 0) continue;
      runs_.Add({.kept = KeptOutput(sources_.kept_outputs, segment, head_.hidden_size()),
                 .ids = sources_.ids + segment.first_token,
                 .guesses = runs[i].guesses,
                 .count = count});
    }
  }
  return {runs_.Upload(), places_.Upload()};
}

absl::Status Guesser::Enqueue(Pass pass) const {
  const Network& network = head_.network;
  pass.rows = pass.attention.rows = {network.dtype, activations_.get(), RowStride(network), rows()};
  pass.attention.pool += sources_.page_offset;
  for (int done = 0;; ++done) {
    ABSL_RETURN_IF_ERROR(Check(LaunchGuess({.runs = runs_.device(),
                                            .passes = done,
                                            .rows = pass.rows,
                                            .input = network.input.first,
                                            .output = network.output.first,
                                            .hidden_size = head_.hidden_size(),
                                            .candidates = head_.candidates,
                                            .embedding = sources_.embedding,
                                            .residual = pass.residual},
                                           pass.queue.stream),
                               "guess tokens"));
    if (done == passes_) return absl::OkStatus();
    pass.attention.places = places_.device() + int64_t{done} * rows();
    for (const BoundStage& stage : stages_) ABSL_RETURN_IF_ERROR(stage(pass));
  }
}

}  // namespace rondo::cuda
