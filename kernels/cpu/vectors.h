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
// The floats in one of its vectors.
int FloatLanes();

// Conversions of whole arrays, which need not be aligned. Narrow rounds to nearest, ties to even.
void Widen(DType dtype, const std::byte* from, std::span<float> to);
void Narrow(DType dtype, std::span<const float> from, std::byte* to);

struct Extremes {
  float lowest;
  float highest;
};

// `data` has at least one element, and need not be aligned. If any is NaN, so is one of the
// results.
Extremes FindExtremes(DType dtype, std::span<const std::byte> data);

// In place: x * sigmoid(x), or with `times_x` false, sigmoid(x).
void ApplySigmoid(std::span<float> values, bool times_x);

// sums += a * b, for each element.
void AddProducts(const float* a, const float* b, std::span<float> sums);

// Summed in double precision.
double SumOfSquares(std::span<const float> values);

// The sum of exp(value - largest), all in double precision.
double SumOfExponentials(std::span<const float> values, double largest);

// Describes a group of floats that has been quantised to integers.
struct IntegerScale {
  float scale;  // NaN unless the floats were all finite, so that a product of them shows it.
  float sum;    // Of the integers.
};

// Quantises `values` with one scale, and replaces each by its rounding error. Takes at most 512
// values, so that the sum is exact.
IntegerScale QuantizeToInt16(std::span<float> values, int16_t* integers);

// The state of one head: `rows` rows of `pitch` floats.
struct HeadState {
  float* data;
  int rows;
  int pitch;
  bool channel_decay;  // Whether a step's decay has a value for each column, or one for all.
};

// s = fma(key, update, s * decay), with `key` and `decay` along a row and an update for each row.
struct JournalEntry {
  float* key;
  float* decay;
  float* updates;
};

// Sets `state` to `base_state` with the entries applied in order. `base_state` may be state.data.
void Replay(HeadState state, const float* base_state, std::span<const JournalEntry> entries);

// The product of each row with `vector`.
void MultiplyRows(HeadState state, const float* vector, float* products);

struct Step {
  const float* query;
  const float* key;
  const float* decay;
  const float* values;
  float beta;
  float skip;
  bool delta_rule;
};

// Finds each row's update, applies it exactly as Replay would, and reads the row's output. `step`
// is a copy, so that the compiler need not load it again after every store to the state.
void TakeStep(HeadState state, Step step, float* updates, float* outputs);

// In place: log(1 + exp(x)).
void ApplySoftplus(std::span<float> values);

struct SelectiveStep {
  const float* rates;  // Laid out as the state is.
  const float* sizes;  // These two have a value for each row.
  const float* updates;
  const float* key;
  const float* query;
};

// s = fma(key, update, s * exp(-rate * size)), and each row's output is s . query.
void TakeSelectiveStep(HeadState state, const SelectiveStep& step, float* outputs);

// state = (1 - gate) * state + gate * input.
void Blend(std::span<float> state, const float* gate, const float* input);

}  // namespace rondo::cpu
