// What a back end runs for a model, and the sizes of its inputs and outputs.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "kernels/network.h"
#include "kernels/operator.h"
#include "kernels/readout.h"

namespace rondo {

using Program = std::variant<Operator, std::shared_ptr<const Network>>;

// Null for an operator.
const Network* NetworkOf(const Program& program);

bool HasDrafts(const Program& program);

// The family of the program's recurrent layers, if it has any.
std::optional<Family> FamilyOf(const Program& program);

std::vector<AttentionSpec> AttentionLayersOf(const Network& network);

// The index of the last stage that keeps anything in a slot or a page, or 0 if none does.
size_t LastStatefulStage(const Network& network);

// A token's record in staging memory: see InputTensors for an operator, dense hidden states for a
// layer, and an int32 id for a language model.
int64_t InputBytesPerToken(const Program& program);

// An append's dense output takes per_token * tokens + per_append bytes.
struct OutputSize {
  // For a model with so many bytes of output for each token, and of logits if it has any.
  static OutputSize Of(Readout readout, int64_t output_bytes, int64_t logits_bytes);

  int64_t For(int64_t tokens) const { return tokens == 0 ? 0 : per_token * tokens + per_append; }

  int64_t per_token = 0;
  int64_t per_append = 0;
};

OutputSize OutputSizeOf(const Program& program, Readout readout);

}  // namespace rondo
