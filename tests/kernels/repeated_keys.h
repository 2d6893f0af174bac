// Operators and tokens whose keys repeat, which is the hardest case for a chunk scan's accuracy.
#pragma once

#include <algorithm>
#include <cstdint>

#include "tests/support/rig.h"
#include "tests/support/specs.h"

namespace rondo::test {

// Their updates erase what the state holds under a key.
inline constexpr Family kErasingFamilies[] = {Family::kKda, Family::kGdn, Family::kRwkv7};

// One head, whose gate is the logarithm of its decay.
inline OperatorSpec WithLogGate(Family family) {
  OperatorSpec spec = TunedSpec(family, DType::kBf16, 1, 1);
  spec.gate = Gate::kLog;
  return spec;
}

// Makes one input repeat its values of the first `period` tokens.
inline void RepeatFirst(Role role, Tokens& tokens, int period = 1) {
  Bytes all;
  for (int64_t i = 0; i < tokens.count(); ++i) Extend(all, tokens.Slice(i % period, 1).Dense(role));
  tokens.SetDense(role, all.data());
}

// The k_k and k_a that training starts from. With them, `rwkv7` adds under the key that it erases.
inline Operator WithParallelKeys(const OperatorSpec& spec) {
  Operator op = RandomOperator(spec, 1);
  std::ranges::fill(op.parameters.k_k, 0.85F);
  std::ranges::fill(op.parameters.k_a, 1);
  return op;
}

}  // namespace rondo::test
