#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "kernels/cpu/packed_matrix.h"
#include "kernels/network.h"
#include "server/backend/cpu/workers.h"

namespace rondo {

// The CPU's copies of a network's matrices. Once it is made, it never reads the checkpoint's files.
class CpuWeights {
 public:
  // Copies all the MatricesOf the network, and tells `on_loaded` of each part of its WeightBytes.
  // The network and the workers must outlive it.
  CpuWeights(const Network& network, Workers& workers,
             const std::function<void(int64_t)>& on_loaded);

  // Looks `matrix` up by its address, so it must be the network's own. Any thread may call it.
  const cpu::PackedMatrix& Of(const Matrix& matrix) const;

  // A matrix, and how many tokens it multiplies.
  struct Group {
    const Matrix* matrix;
    int64_t tokens;
  };
  // Fills in a token's input.
  using Input = std::function<void(int64_t token, std::span<float> values)>;
  // Is given a token's products with some of the matrix's rows, and may change them.
  using Output = std::function<void(int64_t token, int first_row, std::span<float> products)>;
  // An Output that copies the products to `out`, which is [tokens, rows].
  static Output WriteTo(std::span<float> out, int64_t rows);

  // Runs the groups' products together, and counts their tokens from one group on to the next. The
  // workers call `input` and `output`, and have every input before they give any output.
  void Multiply(std::span<const Group> groups, const Input& input, const Output& output) const;
  // From [tokens, columns] to [tokens, rows].
  std::vector<float> Multiply(const Matrix& matrix, std::span<const float> in) const;

 private:
  const Network& network_;
  Workers& workers_;
  std::map<const Matrix*, cpu::PackedMatrix> matrices_;
};

}  // namespace rondo
