// The definition of attention (kernels/attention.h): float64, one token at a time.
#pragma once

#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/dtype.h"

namespace rondo::reference {

// What a session keeps. Both are [tokens, key_heads, head_dim].
struct KeyValueCache {
  std::vector<double> keys;
  std::vector<double> values;
};

// One token's inputs, each with its heads end to end.
struct AttentionInputs {
  std::span<const double> query;
  std::span<const double> key;
  std::span<const double> value;
  std::span<const double> gate;  // Or empty.
};

// Adds a token's key and value to the cache.
void Append(const Attention& attention, DType dtype, const AttentionInputs& token,
            KeyValueCache& cache);

// Appends a token, and returns its output, unrounded.
std::vector<double> Attend(const Attention& attention, DType dtype, const AttentionInputs& token,
                           KeyValueCache& cache);

}  // namespace rondo::reference
