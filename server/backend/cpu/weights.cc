#include "server/backend/cpu/weights.h"

#include <algorithm>
#include <ranges>

#include "kernels/cpu/product.h"

namespace rondo {

CpuWeights::CpuWeights(const Network& network, Workers& workers,
                       const std::function<void(int64_t)>& on_loaded)
    : network_(network), workers_(workers) {
  const auto for_each = [&](int64_t tasks, const std::function<void(int64_t)>& task) {
    workers.ForEach(tasks, [&](int64_t index, std::vector<float>& /*scratch*/) { task(index); });
  };
  // A matrix is resident twice while it is copied, so the vocabulary's large ones go first.
  const std::vector<const Matrix*> matrices = MatricesOf(network);
  network.release_files();
  for (const Matrix* matrix : std::views::reverse(matrices)) {
    matrices_.try_emplace(matrix, *matrix, network.dtype, for_each);
    network.release_files();
    on_loaded(WeightBytes(*matrix, network.dtype));
  }
}

const cpu::PackedMatrix& CpuWeights::Of(const Matrix& matrix) const {
  const auto found = matrices_.find(&matrix);
  const bool tied = found == matrices_.end() && &matrix == &network_.vocabulary->embedding;
  return matrices_.at(tied ? &network_.vocabulary->head : &matrix);
}

void CpuWeights::Multiply(std::span<const Group> groups, const Input& input,
                          const Output& output) const {
  std::vector<cpu::Product> products;
  std::vector<int64_t> first_tokens = {0};
  std::vector<int64_t> first_parts = {0};
  for (const auto& [matrix, tokens] : groups) {
    products.emplace_back(Of(*matrix), tokens);
    first_tokens.push_back(first_tokens.back() + tokens);
    first_parts.push_back(first_parts.back() + products.back().num_parts());
  }
  const auto group_of = [](const std::vector<int64_t>& firsts, int64_t index) {
    return std::ranges::upper_bound(firsts, index) - firsts.begin() - 1;
  };

  workers_.ForEach(first_tokens.back(), [&](int64_t token, std::vector<float>& values) {
    const int64_t group = group_of(first_tokens, token);
    values.resize(products[group].columns());
    input(token, values);
    products[group].SetInput(token - first_tokens[group], values);
  });
  workers_.ForEach(first_parts.back(), [&](int64_t task, std::vector<float>& scratch) {
    const int64_t group = group_of(first_parts, task);
    const cpu::ProductPart part = products[group].RunPart(task - first_parts[group], scratch);
    for (int64_t i = 0; i < part.tokens; ++i) {
      output(first_tokens[group] + part.first_token + i, static_cast<int>(part.first_row),
             part.Of(i));
    }
  });
}

std::vector<float> CpuWeights::Multiply(const Matrix& matrix, std::span<const float> in) const {
  const Group group = {&matrix, std::ssize(in) / matrix.columns};
  const int64_t rows = matrix.rows();
  std::vector<float> out(group.tokens * rows);
  const auto input = [&](int64_t token, std::span<float> values) {
    std::ranges::copy(in.subspan(token * values.size(), values.size()), values.begin());
  };
  Multiply({&group, 1}, input, WriteTo(out, rows));
  return out;
}

CpuWeights::Output CpuWeights::WriteTo(std::span<float> out, int64_t rows) {
  return [out, rows](int64_t token, int first_row, std::span<float> products) {
    std::ranges::copy(products, &out[token * rows + first_row]);
  };
}

}  // namespace rondo
