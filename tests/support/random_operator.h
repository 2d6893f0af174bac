// Seeded random operators and inputs, shaped like those of trained models.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/operator.h"

namespace rondo::test {

// A spec with the family's default scale, and its usual gate where there is a choice. For
// `diagonal`, the width is value_heads * value_dim.
OperatorSpec MakeSpec(Family family, DType dtype, int key_heads, int value_heads, int key_dim,
                      int value_dim);

// For example "kda bf16 H=2 HV=4 K=128 V=64".
std::string Describe(const OperatorSpec& spec);

// Heads remember from a few tokens to a few hundred.
Operator RandomOperator(const OperatorSpec& spec, uint32_t seed);

std::vector<float> RandomState(const OperatorSpec& spec, uint32_t seed);

// The input records of a run of tokens.
class Tokens {
 public:
  // Random values within each input's range. Padding is NaN.
  Tokens(const OperatorSpec& spec, int64_t count, uint32_t seed);

  int64_t count() const { return static_cast<int64_t>(records_.size()) / record_bytes_; }
  const std::vector<std::byte>& records() const { return records_; }
  const std::byte* record(int64_t token) const { return records_.data() + token * record_bytes_; }

  // Sets one element, all elements of one token, or all elements of all tokens of an input.
  void Set(Role role, int64_t token, int64_t index, float value);
  void Fill(Role role, int64_t token, float value);
  void Fill(Role role, float value);

  // One input as the dense [count, ...] tensor that a client sends, and the reverse.
  std::vector<std::byte> Dense(Role role) const;
  void SetDense(Role role, const std::byte* dense);

  Tokens Slice(int64_t first, int64_t count) const;

 private:
  Tokens(const Tokens& like, std::vector<std::byte> records);

  const InputTensor& Find(Role role) const;

  DType dtype_;
  std::vector<InputTensor> inputs_;
  int64_t record_bytes_;
  std::vector<std::byte> records_;
};

}  // namespace rondo::test
