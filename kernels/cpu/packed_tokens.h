// The activations of a product, packed chunk by chunk in the order in which a panel reads them.
//
// For float and FP8 weights they stay fp32. For 4-bit weights they are quantised to 16-bit
// integers, with a scale for each chunk of each token. That is more precise than bf16. In an fp32
// network each value has a second integer, or term, which holds the first one's rounding error.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/vectors.h"
#include "kernels/round_up.h"

namespace rondo::cpu {

// The kernels take one token, or an even number.
constexpr int64_t PaddedTokens(int64_t tokens) { return tokens == 1 ? 1 : RoundUp(tokens, 2); }

class PackedTokens {
 public:
  // Room for the tokens that panels of `format` multiply, in a network of `dtype`.
  PackedTokens(int64_t tokens, int64_t columns, const PanelFormat& format, DType dtype);

  // Whether panels of this format can read them too.
  bool Suits(const PanelFormat& format) const;

  // Different tokens may be set on different threads at once.
  void Set(int64_t token, std::span<const float> values);

  int64_t columns() const { return columns_; }
  int terms() const { return terms_; }
  // The words of one token's chunk. A word is a float, or a pair of integers.
  int64_t chunk_words() const { return integers_ ? chunk_columns_ / 2 : chunk_columns_; }

  // Both point into arrays that go on with the later tokens. Scale is null for floats.
  const float* Words(int64_t chunk, int term, int64_t token) const {
    return &words_[IndexOf(chunk, term, token) * chunk_words()];
  }
  const IntegerScale* Scale(int64_t chunk, int term, int64_t token) const {
    return integers_ ? &scales_[IndexOf(chunk, term, token)] : nullptr;
  }

 private:
  int64_t IndexOf(int64_t chunk, int term, int64_t token) const {
    return (chunk * terms_ + term) * tokens_ + token;
  }

  void SetIntegers(int64_t chunk, int64_t token, std::span<const float> values);

  int64_t tokens_;  // Padded with zeros.
  int64_t columns_;
  int64_t chunk_columns_;
  bool integers_;
  int terms_;
  std::unique_ptr<float[]> words_;
  std::vector<IntegerScale> scales_;
};

}  // namespace rondo::cpu
