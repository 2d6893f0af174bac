#include "client/command/random_inputs.h"

#include <algorithm>
#include <cstddef>
#include <random>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace rondo::command {
namespace {

absl::Status CheckSize(int64_t tokens, int64_t token_bytes) {
  constexpr int64_t kMaxBytes = int64_t{4} << 30;
  if (token_bytes <= kMaxBytes / tokens) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(tokens, " random tokens of ", token_bytes,
                                                 " bytes each would exceed the limit of 4 GiB"));
}

}  // namespace

absl::StatusOr<std::vector<client::Tensor>> RandomInputs(const client::ModelInfo& model,
                                                         int64_t tokens, uint32_t seed) {
  int64_t token_bytes = 0;
  for (const client::TensorInfo& info : model.inputs) token_bytes += info.bytes();
  ABSL_RETURN_IF_ERROR(CheckSize(tokens, token_bytes));

  std::mt19937 random(seed);
  std::vector<client::Tensor> inputs;
  for (const client::TensorInfo& info : model.inputs) {
    client::Tensor& input = inputs.emplace_back(client::Tensor{info.name, info.dtype, info.shape});
    input.shape.insert(input.shape.begin(), tokens);
    input.data.resize(tokens * info.bytes());
    auto* const data = reinterpret_cast<std::byte*>(input.data.data());
    std::uniform_real_distribution<float> value(std::max(info.min.value_or(-1), -1.0F),
                                                std::min(info.max.value_or(1), 1.0F));
    for (int64_t i = 0; i < std::ssize(input.data) / SizeOf(info.dtype); ++i) {
      StoreElement(info.dtype, value(random), data, i);
    }
  }
  return inputs;
}

absl::StatusOr<std::vector<int32_t>> RandomTokenIds(const client::ModelInfo& model, int64_t tokens,
                                                    uint32_t seed) {
  ABSL_RETURN_IF_ERROR(CheckSize(tokens, sizeof(int32_t)));
  std::mt19937 random(seed);
  std::uniform_int_distribution<int32_t> id(0, static_cast<int32_t>(model.vocabulary_size - 1));
  std::vector<int32_t> ids(tokens);
  std::ranges::generate(ids, [&] { return id(random); });
  return ids;
}

}  // namespace rondo::command
