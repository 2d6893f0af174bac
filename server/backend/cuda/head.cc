#include "server/backend/cuda/head.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "kernels/operator_view.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

int64_t BytesOf(const Rows& rows) { return rows.count * rows.stride * SizeOf(rows.dtype); }

}  // namespace

const float* KeptOutput(float* kept_outputs, const Segment& segment, int hidden_size) {
  if (segment.read_slot == kNoSlot) return nullptr;
  return StateIn(kept_outputs, segment.read_slot) + int64_t{segment.journal_length} * hidden_size;
}

Head::Head(const Network& network, const Sources& sources)
    : sources_(sources),
      output_(network.output),
      vocabulary_(network.vocabulary ? static_cast<int>(network.vocabulary->head.rows()) : 0),
      scale_(network.vocabulary ? network.vocabulary->logit_scale : 1),
      hidden_{.dtype = network.dtype,
              .stride = RoundUp(output_.count, kColumnAlignment),
              .count = kMaxRows},
      logits_{.dtype = DType::kFp32,
              .stride = RoundUp(vocabulary_, kColumnAlignment),
              .count = kMaxRows},
      rule_buffer_(vocabulary_) {}

int64_t Head::BufferBytes(const Network& network) {
  const Head head(network, {});
  return BytesOf(head.hidden_) + BytesOf(head.logits_) +
         head.num_summaries() * int64_t{sizeof(LogitSummary)} + head.rule_buffer_.bytes();
}

absl::Status Head::Allocate(const BackendOptions& options) {
  ABSL_ASSIGN_OR_RETURN(memory_,
                        AllocateDevice<std::byte>(BytesOf(hidden_) + BytesOf(logits_), "logits"));
  ABSL_ASSIGN_OR_RETURN(summaries_, AllocateDevice<LogitSummary>(num_summaries(), "logits"));
  hidden_.data = memory_.get();
  logits_.data = memory_.get() + BytesOf(hidden_);
  ABSL_RETURN_IF_ERROR(rule_buffer_.Allocate());
  // A run may have a readout and a draw at each place.
  ABSL_RETURN_IF_ERROR(before_.predictions.Allocate(int64_t{2} * options.max_batch_runs, "logits"));
  return after_.predictions.Allocate(int64_t{2} * options.max_batch_tokens, "logits");
}

std::vector<Transfer> Head::Plan(std::span<const TokenRun> runs,
                                 std::span<const Segment> segments) {
  for (PredictionList* list : {&before_, &after_}) {
    list->predictions.Clear();
    list->rules.clear();
  }
  draws_.clear();
  // If the batch runs ahead, the device has yet to copy the previous one's rules.
  if (runs.front().drawn == nullptr) rule_buffer_.Clear();
  for (size_t i = 0; i < runs.size(); ++i) {
    const TokenRun& run = runs[i];
    if (run.draws.count > 0 && HasRules(run.draws, 0)) draws_.push_back(run.draws);
    ForEachPrediction(run,
                      [&](const PredictionRequest& request) { Add(run, segments[i], request); });
  }
  return {before_.predictions.Upload(), after_.predictions.Upload()};
}

void Head::Add(const TokenRun& run, const Segment& segment, const PredictionRequest& request) {
  HiddenSource source;
  if (request.after > 0) {
    source.row = segment.first_token + request.after - 1;
  } else {
    source.kept = KeptOutput(sources_.kept_outputs, segment, output_.count);
  }
  const bool draws = request.kind == PredictionKind::kDraw;
  const bool ruled = draws && HasRules(run.draws, request.draw);
  PredictionList& list = request.after > 0 ? after_ : before_;
  list.predictions.Add(
      {.source = source,
       .kind = request.kind,
       .top_tokens = request.top_tokens,
       .id = sources_.ids + segment.first_token + request.after,
       .sampling = run.draws.sampling,
       .uniform = request.uniform,
       .greedy = draws && !ruled && request.top_tokens == 0 && run.draws.sampling.temperature == 0,
       .output = request.output});
  list.rules.push_back({.draws = ruled ? &draws_.back() : nullptr,
                        .draw = request.draw,
                        .drawn_since = request.draw + (run.drawn != nullptr ? 1 : 0)});
}

absl::Status Head::EnqueueBefore(const Rows& rows, Gemm& gemm, Queue queue) {
  return Enqueue(before_, rows, gemm, queue);
}

absl::Status Head::EnqueueAfter(const Rows& rows, Gemm& gemm, Queue queue) {
  return Enqueue(after_, rows, gemm, queue);
}

absl::Status Head::Enqueue(const PredictionList& list, const Rows& rows, Gemm& gemm, Queue queue) {
  const bool ruled =
      std::ranges::any_of(list.rules, [](RuledDraw each) { return each.draws != nullptr; });
  // Rules change a copy of the logits, in the second half of their buffer.
  const int at_once = ruled ? kMaxRows / 2 : kMaxRows;
  for (int first = 0; first < list.predictions.size(); first += at_once) {
    Rows hidden = hidden_;
    hidden.count = std::min(at_once, list.predictions.size() - first);
    const PredictArguments arguments = {
        .logits = {reinterpret_cast<float*>(logits_.data), logits_.stride, vocabulary_,
                   hidden.count, summaries_.get()},
        .predictions = list.predictions.device() + first};
    ABSL_RETURN_IF_ERROR(Check(LaunchGather(arguments.predictions, rows, output_, hidden, queue),
                               "gather hidden states"));
    ABSL_RETURN_IF_ERROR(Summarize(hidden, arguments, gemm, queue));
    ABSL_RETURN_IF_ERROR(
        ruled
            ? PredictWithRules(arguments, std::span(list.rules).subspan(first, hidden.count), queue)
            : Check(LaunchPredict(arguments, queue), "predict tokens"));
  }
  return absl::OkStatus();
}

absl::Status Head::Summarize(const Rows& hidden, const PredictArguments& arguments, Gemm& gemm,
                             Queue queue) const {
  const Product product = {.weight = sources_.weight,
                           .bias = nullptr,
                           .in = hidden,
                           .in_columns = {0, output_.count},
                           .out = logits_,
                           .out_columns = {0, vocabulary_},
                           .scale = scale_};
  if (gemm.CanFuse(product)) {
    return gemm.Enqueue(product, queue, {.epilogue = Epilogue::kSummarize, .predict = arguments});
  }
  ABSL_RETURN_IF_ERROR(gemm.Enqueue(product, queue));
  return Check(LaunchSummarize(arguments.logits, queue), "summarise logits");
}

absl::Status Head::PredictWithRules(PredictArguments arguments, std::span<const RuledDraw> draws,
                                    Queue queue) {
  const Logits all = arguments.logits;
  arguments.scratch = reinterpret_cast<float*>(logits_.At(kMaxRows / 2, 0));
  for (int first = 0; first < all.count; first += arguments.logits.count) {
    ABSL_ASSIGN_OR_RETURN(const std::span<const LogitRules> rules,
                          rule_buffer_.Upload(draws.subspan(first), queue.stream));
    arguments.logits = all.Subspan(first, static_cast<int>(rules.size()));
    arguments.rules = rules.data();
    ABSL_RETURN_IF_ERROR(Check(LaunchPredict(arguments, {queue.stream}), "predict tokens"));
    arguments.predictions += rules.size();
  }
  return absl::OkStatus();
}

}  // namespace rondo::cuda
