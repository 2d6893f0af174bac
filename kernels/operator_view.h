// An operator as kernels see it: plain data, with pointers into the memory of their own device.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/operator.h"
#include "kernels/slot.h"

namespace rondo {

// Byte offsets in a token's input record. An input that the family lacks has offset 0.
struct RecordLayout {
  int64_t query;
  int64_t key;
  int64_t value;
  int64_t gate;
  int64_t beta;
  int64_t rate;
  int64_t angle;
  int64_t input_bytes;
  int64_t output_bytes;
  bool fp32_output = false;  // Otherwise the output has the dtype of the inputs.
};

RecordLayout RecordLayoutOf(const OperatorSpec& spec);

// A parameter that the operator lacks is null.
struct OperatorView {
  OperatorSpec spec;
  RecordLayout record;
  SlotLayout slot;
  const float* rate;  // exp(A_log).
  const float* dt_bias;
  const float* d;
  const float* k_k;
  const float* k_a;
  const float* b_bias;
  const float* c_bias;
  const float* mimo_x;
};

// An operator's parameters in the form that kernels use, in one array for one upload.
std::vector<float> PackParameters(const Operator& op);

// `parameters` points to a copy of PackParameters, which must outlive the view.
OperatorView ViewOf(const OperatorSpec& spec, const float* parameters);

// The state in a slot of the pool.
constexpr float* StateIn(float* pool, Slot slot) {
  return pool + static_cast<int64_t>(slot) / int64_t{sizeof(float)};
}

}  // namespace rondo
