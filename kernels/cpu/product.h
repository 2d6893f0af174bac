// Matrix products, straight from weights of any width, cut into parts for threads to share. A
// token's bits depend neither on the other tokens nor on the threads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/packed_tokens.h"

namespace rondo::cpu {

// Some rows of the weights, times some tokens.
struct ProductPart {
  // `token` counts from first_token.
  std::span<float> Of(int64_t token) const {
    return {sums + token * pitch, sums + token * pitch + rows};
  }

  int64_t first_token;
  int64_t tokens;
  int64_t first_row;
  int64_t rows;
  float* sums;
  int64_t pitch;
};

// weights · input, for each of some tokens. Set every input, and then run every part. Different
// inputs, or different parts, may be given to different threads at once.
class Product {
 public:
  // The weights must outlive it. There may be no tokens.
  Product(const PackedMatrix& weights, int64_t tokens);

  int64_t columns() const { return weights_->columns(); }
  void SetInput(int64_t token, std::span<const float> values);

  int64_t num_parts() const;
  // The result lies in `scratch`.
  ProductPart RunPart(int64_t part, std::vector<float>& scratch) const;

 private:
  const PackedTokens* InputsFor(const PanelFormat& format) const;

  const PackedMatrix* weights_;
  int64_t tokens_;
  std::vector<PackedTokens> inputs_;  // In each form that some panel needs.
};

}  // namespace rondo::cpu
