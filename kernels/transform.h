// The light stages that only some architectures have. Each works on one token's row, may read its
// residual, and needs no state. Their arithmetic is written once, in transform_parts.h, and every
// back end runs that. So a new one needs no kernel of its own.
//
// An `int` names the first column of an input whose width follows from the rest.
#pragma once

#include <array>
#include <variant>
#include <vector>

#include "kernels/columns.h"

namespace rondo {

// x = weight * (x - mean(x)) / sqrt(variance(x) + epsilon) + bias, in place. The parameters are the
// weight and then the bias.
struct LayerNorm {
  Columns columns;
  float epsilon;
};

// x = f(x), in place.
struct Pointwise {
  enum class Function { kSigmoid, kTanh, kGelu };

  Columns columns;
  Function function;
};

// out[i] = the sum over j of weights[i][j] * in[j], channel by channel. The parameters are the
// weights, [outputs, inputs, width]. A lone output may be one of the inputs.
struct Mix {
  static constexpr int kMaxTerms = 6;

  int width;
  int inputs;
  int outputs;
  std::array<int, kMaxTerms> in;
  std::array<int, kMaxTerms> out;
};

// x += (target - x) * sigmoid(gate), in place.
struct Interpolate {
  Columns columns;
  int target;
  int gate;
};

// What follows RWKV-7's recurrence, for each head:
//
//   out = (layer_norm(in) + sum(query * added key * r_k) * value) * gate
//
// The parameters are the norm's weight and bias, for all heads, and then k_a and r_k.
struct Rwkv7Output {
  int heads;
  int key_dim;
  int value_dim;
  float epsilon;
  int in;
  bool fp32_in;  // See Recur::fp32_out. Otherwise `out` may be `in`.
  int query;
  int key;
  int value;
  int rate;  // The logits of the rate of erasure.
  int gate;
  int out;
};

// The inputs of Echo-DSRN's slow memory, in place:
//
//   gate = sigmoid(gate + sensitivity * mean(min((residual - predicted)², 10)))
//   value = tanh(value)
//
// The parameters are each gate's sensitivity.
struct MemoryInputs {
  Columns gate;
  int value;
  Columns predicted;
};

struct Transform {
  using Kind = std::variant<LayerNorm, Pointwise, Mix, Interpolate, Rwkv7Output, MemoryInputs>;

  Kind kind;
  std::vector<float> parameters;
};

}  // namespace rondo
