// Matrix products in fp32, by OpenBLAS.
#pragma once

#include <cstdint>
#include <span>

namespace rondo::cpu {

// out[token] = weights · in[token]. All three are dense and row-major.
struct Product {
  std::span<const float> weights;
  int64_t columns;
  std::span<const float> in;
  std::span<float> out;
  bool same_bits;  // Takes the tokens one by one, so that none affects another's rounding.
};

// The parts depend only on the weights' shape. Different ones may run on different threads at once.
int64_t NumParts(const Product& product);
void MultiplyPart(const Product& product, int64_t part);

}  // namespace rondo::cpu
