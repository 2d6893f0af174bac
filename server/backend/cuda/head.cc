#include "server/backend/cuda/head.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

int64_t BytesOf(const Rows& rows) { return rows.count * rows.stride * SizeOf(rows.dtype); }

}  // namespace

Head::Head(const Network& network, const std::byte* weight)
    : weight_(weight),
      output_(network.output),
      vocabulary_(network.vocabulary ? static_cast<int>(network.vocabulary->head.rows()) : 0),
      scale_(network.vocabulary ? network.vocabulary->logit_scale : 1),
      hidden_{.dtype = network.dtype,
              .stride = RoundUp(output_.count, kColumnAlignment),
              .count = kAtOnce},
      logits_{.dtype = DType::kFp32,
              .stride = RoundUp(vocabulary_, kColumnAlignment),
              .count = kAtOnce} {}

int64_t Head::BufferBytes(const Network& network) {
  const Head head(network, nullptr);
  return BytesOf(head.hidden_) + BytesOf(head.logits_) +
         head.MostSummaries() * int64_t{sizeof(LogitSummary)};
}

int64_t Head::MostSummaries() const {
  return int64_t{kAtOnce} * CeilDiv(vocabulary_, LogitSummary::kLogits);
}

absl::Status Head::Allocate() {
  ABSL_ASSIGN_OR_RETURN(memory_,
                        AllocateDevice<std::byte>(BytesOf(hidden_) + BytesOf(logits_), "logits"));
  ABSL_ASSIGN_OR_RETURN(summaries_, AllocateDevice<LogitSummary>(MostSummaries(), "logits"));
  hidden_.data = memory_.get();
  logits_.data = memory_.get() + BytesOf(hidden_);
  return absl::OkStatus();
}

absl::Status Head::Enqueue(std::span<const Prediction> predictions, const Rows& rows, Gemm& gemm,
                           Queue queue) const {
  Rows hidden = hidden_;
  for (; !predictions.empty(); predictions = predictions.subspan(hidden.count)) {
    hidden.count = std::min<int>(kAtOnce, static_cast<int>(predictions.size()));
    ABSL_RETURN_IF_ERROR(
        Check(LaunchGather(predictions.data(), rows, output_, hidden, queue.stream),
              "gather hidden states"));
    ABSL_RETURN_IF_ERROR(gemm.Enqueue({.weight = weight_,
                                       .bias = nullptr,
                                       .in = hidden,
                                       .in_columns = {0, output_.count},
                                       .out = logits_,
                                       .out_columns = {0, vocabulary_},
                                       .scale = scale_},
                                      queue));
    ABSL_RETURN_IF_ERROR(
        Check(LaunchPredict({.predictions = predictions.data(),
                             .count = hidden.count,
                             .logits = reinterpret_cast<const float*>(logits_.data),
                             .stride = logits_.stride,
                             .vocabulary = vocabulary_,
                             .summaries = summaries_.get()},
                            queue),
              "predict tokens"));
  }
  return absl::OkStatus();
}

}  // namespace rondo::cuda
