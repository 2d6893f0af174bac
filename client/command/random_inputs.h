#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "client/model.h"
#include "client/tensor.h"

namespace rondo::command {

// Seeded inputs, uniform in [-1, 1] or the part of it that the model accepts. Refuses to make more
// than 4 GiB. Requires tokens > 0.
absl::StatusOr<std::vector<client::Tensor>> RandomInputs(const client::ModelInfo& model,
                                                         int64_t tokens, uint32_t seed);

// The same for a language model, uniform over its vocabulary.
absl::StatusOr<std::vector<int32_t>> RandomTokenIds(const client::ModelInfo& model, int64_t tokens,
                                                    uint32_t seed);

}  // namespace rondo::command
