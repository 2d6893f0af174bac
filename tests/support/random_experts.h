// A mixture of experts with random weights, and what it computes in float64.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "kernels/network.h"
#include "tests/support/random_matrix.h"

namespace rondo::test {

struct ExpertsSpec {
  Routing routing;
  int columns;
  int width;  // Of an expert's hidden values.
  bool gated = true;
  WeightFormat format = kBf16Weights;
  int distinct = kMaxExperts + 1;  // Later experts repeat the weights of earlier ones.
};

class RandomExperts {
 public:
  explicit RandomExperts(const ExpertsSpec& spec);

  // Its input starts a row, and its output follows.
  const Experts& stage() const { return stage_; }
  int row_width() const { return 2 * stage_.out.first; }

  // Both take [tokens, columns].
  std::vector<float> Logits(std::span<const float> in) const;
  std::vector<double> Apply(std::span<const float> in) const;

 private:
  RandomMatrix router_;
  std::deque<RandomMatrix> ups_;
  std::deque<RandomMatrix> downs_;
  Experts stage_;
};

// Of a standard normal distribution.
std::vector<std::byte> RandomElements(DType dtype, int64_t count, uint32_t seed);

}  // namespace rondo::test
