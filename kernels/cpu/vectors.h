// The vectorised loops of the CPU kernels. Highway picks the instruction set at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/dtype.h"

namespace rondo::cpu {

// For example "AVX2".
std::string_view InstructionSet();

// Conversions of whole arrays, which need not be aligned. Narrow rounds to nearest, ties to even.
void Widen(DType dtype, const std::byte* from, std::span<float> to);
void Narrow(DType dtype, std::span<const float> from, std::byte* to);

struct Extremes {
  float lowest;
  float highest;
};

// Of at least one element, aligned or not. If any is NaN, so is one of the two.
Extremes FindExtremes(DType dtype, std::span<const std::byte> data);

// The state of one head: `rows` rows of `pitch` floats.
struct HeadState {
  float* data;
  int rows;
  int pitch;
};

// s = fma(key, update, s * decay), with `key` and `decay` along a row and an update for each row.
void Replay(HeadState state, const float* decay, const float* key, const float* updates);

struct Step {
  const float* query;
  const float* key;
  const float* decay;
  const float* values;
  float beta;
  float skip;
  bool delta_rule;
};

// Finds each row's update, applies it exactly as Replay would, and reads the row's output.
void TakeStep(HeadState state, const Step& step, float* updates, float* outputs);

// state = (1 - gate) * state + gate * input.
void Blend(std::span<float> state, const float* gate, const float* input);

}  // namespace rondo::cpu
