// What a back end runs for a model, and the sizes that follow from it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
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

// A token's record in staging memory: see InputTensors for an operator, dense hidden states for a
// layer, and an int32 id for a language model.
int64_t InputBytesPerToken(const Program& program);

// An append's dense output takes per_token * tokens + per_append bytes.
struct OutputSize {
  int64_t For(int64_t tokens) const { return tokens == 0 ? 0 : per_token * tokens + per_append; }

  int64_t per_token = 0;
  int64_t per_append = 0;
};

OutputSize OutputSizeOf(const Program& program, Readout readout);

int64_t SlotBytes(const Program& program);

// An fp32 part of a session's canonical state, which is independent of device and slot layout.
struct StateTensor {
  std::string name;
  Shape shape;
};

// The parts, in the order in which they lie end to end in memory. An operator has one, `state`.
//
// With `draft_tokens`, those parts hold the state before that many tokens which can still be taken
// back. After them come the parts NAME.draft_*, with what each of these tokens adds.
std::vector<StateTensor> StateTensors(const Program& program, int draft_tokens = 0);
int64_t StateBytes(const Program& program, int draft_tokens = 0);

}  // namespace rondo
