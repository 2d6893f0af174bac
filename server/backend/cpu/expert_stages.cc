#include "server/backend/cpu/expert_stages.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/cpu/routing.h"
#include "kernels/cpu/vectors.h"
#include "kernels/gates.h"

namespace rondo {
namespace {

// Enough for the products to fill the cores, and few enough to bound their buffers.
constexpr size_t kAssignmentsAtOnce = 512;

// A token, and one of its experts.
struct ExpertAssignment {
  int expert;
  int64_t token;
  float weight;
};

// Ordered by expert.
std::vector<ExpertAssignment> AssignExperts(const Experts& stage, const CpuBatch& batch) {
  const Routing& routing = stage.routing;
  const std::vector<float> logits =
      batch.weights.Multiply(stage.router, batch.rows.Read(0, batch.tokens, stage.router_in));
  const int64_t chosen = routing.all_chosen();
  std::vector<ExpertAssignment> assignments(batch.tokens * chosen);
  batch.workers.ForEach(batch.tokens, [&](int64_t token, std::vector<float>&) {
    std::vector<ExpertChoice> choices(chosen);
    cpu::Route(routing, std::span(logits).subspan(token * routing.logits(), routing.logits()),
               stage.bias, choices);
    for (int64_t i = 0; i < chosen; ++i) {
      assignments[token * chosen + i] = {choices[i].expert, token, choices[i].weight};
    }
  });
  std::ranges::stable_sort(assignments, {}, &ExpertAssignment::expert);
  return assignments;
}

// Multiplies each assignment's input by one `part` of its expert.
std::vector<float> MultiplyByExperts(const Experts& stage, Matrix Expert::* part,
                                     std::span<const ExpertAssignment> assignments,
                                     const CpuWeights& weights, const CpuWeights::Input& input) {
  std::vector<CpuWeights::Group> groups;
  for (const ExpertAssignment& assignment : assignments) {
    const Matrix* matrix = &(stage.experts[assignment.expert].*part);
    if (groups.empty() || groups.back().matrix != matrix) groups.push_back({matrix, 0});
    ++groups.back().tokens;
  }
  const int64_t rows = (stage.experts.front().*part).rows();
  std::vector<float> out(assignments.size() * rows);
  weights.Multiply(groups, input, CpuWeights::WriteTo(out, rows));
  return out;
}

// From one assignment's outputs of expert.up, to its inputs of expert.down.
void ActivateExpert(const Expert& expert, DType dtype, const float* in, std::span<float> out) {
  const bool gated = expert.gated();
  for (size_t i = 0; i < out.size(); ++i) {
    const float x = in[i];
    out[i] = gated ? x * Sigmoid(x) * in[out.size() + i] : (x < 0 ? 0 : x * x);
  }
  std::vector<std::byte> rounded(out.size() * SizeOf(dtype));
  cpu::Narrow(dtype, out, rounded.data());
  cpu::Widen(dtype, rounded.data(), out);
}

// Gives a row of outputs for each assignment.
std::vector<float> RunExperts(const Experts& stage, std::span<const ExpertAssignment> assignments,
                              const CpuBatch& batch) {
  const auto read = [&](int64_t i, std::span<float> values) {
    batch.rows.Read(assignments[i].token, stage.in, values);
  };
  const std::vector<float> up =
      MultiplyByExperts(stage, &Expert::up, assignments, batch.weights, read);
  const size_t pitch = up.size() / assignments.size();
  const auto activate = [&](int64_t i, std::span<float> values) {
    ActivateExpert(stage.experts.front(), batch.rows.dtype, &up[i * pitch], values);
  };
  return MultiplyByExperts(stage, &Expert::down, assignments, batch.weights, activate);
}

}  // namespace

// Each token adds up its experts in the order of their indices, whatever the other tokens choose.
void ApplyExperts(const Experts& stage, const CpuBatch& batch) {
  const std::vector<ExpertAssignment> all = AssignExperts(stage, batch);
  const int64_t width = stage.in.count;
  std::vector<float> sums(batch.tokens * width);
  for (size_t first = 0; first < all.size(); first += kAssignmentsAtOnce) {
    const auto some =
        std::span(all).subspan(first, std::min(kAssignmentsAtOnce, all.size() - first));
    const std::vector<float> values = RunExperts(stage, some, batch);
    const int64_t shares = std::min<int64_t>(batch.workers.count(), batch.tokens);
    batch.workers.ForEach(shares, [&](int64_t share, std::vector<float>&) {
      for (int64_t row = 0; row < std::ssize(some); ++row) {
        const auto [expert, token, weight] = some[row];
        if (token % shares != share) continue;
        for (int64_t i = 0; i < width; ++i)
          sums[token * width + i] += weight * values[row * width + i];
      }
    });
  }
  batch.workers.ForEach(batch.tokens, [&](int64_t token, std::vector<float>&) {
    batch.rows.Write(token, stage.out, std::span(sums).subspan(token * width, width));
  });
}

void ApplyProjectHeads(const ProjectHeads& stage, const CpuBatch& batch) {
  const int heads = static_cast<int>(stage.weights.size());
  const int in = stage.in.count / heads;
  const int out = stage.out.count / heads;
  const int64_t tokens_at_once = std::max<int64_t>(4 * kAssignmentsAtOnce / heads, 1);
  for (int64_t first = 0; first < batch.tokens; first += tokens_at_once) {
    const int64_t tokens = std::min(tokens_at_once, batch.tokens - first);
    std::vector<CpuWeights::Group> groups;
    groups.reserve(heads);
    for (const Matrix& matrix : stage.weights) groups.push_back({&matrix, tokens});
    const auto head_of = [&](int64_t i) { return static_cast<int>(i / tokens); };
    batch.weights.Multiply(
        groups,
        [&](int64_t i, std::span<float> values) {
          batch.rows.Read(first + i % tokens, {stage.in.first + head_of(i) * in, in}, values);
        },
        [&](int64_t i, int row, std::span<float> products) {
          const int column = stage.out.first + head_of(i) * out + row;
          batch.rows.Write(first + i % tokens, {column, static_cast<int>(products.size())},
                           products);
        });
  }
}

}  // namespace rondo
