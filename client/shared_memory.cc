#include "client/shared_memory.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/reason.h"
#include "kernels/round_up.h"

namespace rondo::client {

absl::StatusOr<SharedBatch> LayOut(const ModelInfo& model, std::string region, int64_t max_tokens) {
  constexpr int64_t kAlignment = 256;
  if (model.is_language_model() || max_tokens < 1 || !std::in_range<int32_t>(max_tokens)) {
    return Failure(absl::StatusCode::kInvalidArgument, Reason::kBadRequest,
                   absl::StrCat("a shared batch is for an operator or a layer, and 1 to 2^31 - 1 "
                                "tokens; got a ",
                                model.kind, " and ", max_tokens));
  }
  SharedBatch batch{.region = std::move(region), .max_tokens = max_tokens};
  const auto place = [&](const TensorInfo& info) {
    SharedTensor tensor{.name = info.name, .offset = batch.bytes, .row_bytes = info.bytes()};
    batch.bytes += RoundUp(max_tokens * tensor.row_bytes, kAlignment);
    return tensor;
  };
  for (const TensorInfo& input : model.inputs) batch.inputs.push_back(place(input));
  for (const TensorInfo& output : model.outputs) batch.output = place(output);
  return batch;
}

}  // namespace rondo::client
