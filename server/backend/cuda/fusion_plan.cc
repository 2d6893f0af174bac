#include "server/backend/cuda/fusion_plan.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <variant>

#include "kernels/cuda/experts/launch.h"
#include "kernels/cuda/network/product.h"
#include "kernels/cuda/output_norm.h"

namespace rondo::cuda {
namespace {

int EndOf(Columns columns) { return columns.first + columns.count; }
bool Same(Columns a, Columns b) { return a.first == b.first && a.count == b.count; }
bool Overlap(Columns a, Columns b) { return a.first < EndOf(b) && b.first < EndOf(a); }
bool Within(Columns a, Columns b) { return a.first >= b.first && EndOf(a) <= EndOf(b); }

// The columns that a stage may read, and those that it is sure to overwrite.
struct ColumnUse {
  std::vector<Columns> reads;
  Columns writes;
};

struct ColumnUseOf {
  ColumnUse operator()(const Project& stage) const { return {{stage.in}, stage.out}; }
  ColumnUse operator()(const ProjectHeads& stage) const { return {{stage.in}, stage.out}; }
  ColumnUse operator()(const Experts& stage) const {
    return {{stage.in, stage.router_in}, stage.out};
  }
  ColumnUse operator()(const Convolve& stage) const { return {{stage.in}, stage.out}; }
  ColumnUse operator()(const LogSigmoid& stage) const { return {{stage.columns}}; }
  ColumnUse operator()(const Scale& stage) const { return {{stage.columns}}; }
  ColumnUse operator()(const Normalize& stage) const {
    return {{stage.addend.value_or(Columns{})}, stage.out};
  }
  ColumnUse operator()(const Modulate& stage) const {
    return {{stage.in, stage.gate.value_or(Columns{})}, stage.out};
  }

  // The other kinds are taken to read the whole row.
  ColumnUse operator()(const Transform& stage) const {
    if (const auto* kind = std::get_if<Pointwise>(&stage.kind)) return {{kind->columns}};
    if (const auto* kind = std::get_if<MemoryInputs>(&stage.kind)) {
      return {{kind->gate, {kind->value, kind->gate.count}, kind->predicted}};
    }
    return {{{0, width}}};
  }

  // These two name their inputs by the first column. One stage wrote each input whole, so that
  // column stands for the rest.
  ColumnUse operator()(const Recur& stage) const {
    ColumnUse use = {{{stage.value, 1}, {stage.gate, 1}}, stage.out};
    if (stage.op.spec.family != Family::kDiagonal) {
      use.reads.insert(use.reads.end(), {{stage.query, 1}, {stage.key, 1}});
    }
    if (HasBeta(stage.op.spec.family)) use.reads.push_back({stage.beta, 1});
    if (IsTrapezoidal(stage.op.spec.family)) {
      use.reads.insert(use.reads.end(), {{stage.rate, 1}, {stage.angle, 1}});
    }
    return use;
  }
  ColumnUse operator()(const Attend& stage) const {
    return {
        {{stage.query, 1}, {stage.key, 1}, {stage.value, 1}, {stage.gate.value_or(stage.key), 1}},
        stage.out};
  }

  int width;
};

class FusionPlanner {
 public:
  FusionPlanner(const Network& network, const Gpu& gpu) : network_(network), gpu_(gpu) {}

  Fused Plan(size_t index) const {
    const Stage& stage = network_.stages[index];
    if (PointwiseAt(index) != nullptr) return PlanPointwise(index);
    if (const Project* project = ProjectAt(index - 1)) {
      if (const auto* convolve = std::get_if<Convolve>(&stage)) return Plan(*project, *convolve);
      if (const auto* gate = std::get_if<Modulate>(&stage)) return Plan(*project, *gate, index);
      if (const auto* norm = std::get_if<Normalize>(&stage)) return Plan(*project, *norm, index);
    }
    if (const auto* mixture = std::get_if<Experts>(&network_.stages[index - 1])) {
      if (const auto* norm = std::get_if<Normalize>(&stage)) return Plan(*mixture, *norm, index);
    }
    const auto* recur = std::get_if<Recur>(&network_.stages[index - 1]);
    const auto* norm = std::get_if<Modulate>(&stage);
    return recur != nullptr && norm != nullptr ? Plan(*recur, *norm, index) : Fused::kNo;
  }

 private:
  // Null unless the stage is one that LaunchDecodeProduct runs.
  const Project* ProjectAt(size_t index) const {
    if (index >= network_.stages.size()) return nullptr;
    const auto* project = std::get_if<Project>(&network_.stages[index]);
    return project != nullptr && project->in.count % kColumnAlignment == 0 ? project : nullptr;
  }

  const Pointwise* PointwiseAt(size_t index) const {
    const auto* transform = std::get_if<Transform>(&network_.stages[index]);
    return transform != nullptr ? std::get_if<Pointwise>(&transform->kind) : nullptr;
  }

  // Whether no later stage reads the values that some columns hold after stage `index`.
  bool IsDead(Columns columns, size_t index) const {
    std::vector<bool> live(network_.width);
    const auto range = [&](Columns of) {
      return std::ranges::subrange(live.begin() + of.first, live.begin() + EndOf(of));
    };
    const auto any_live = [&](Columns of) {
      return Overlap(of, columns) && std::ranges::any_of(range(of), [](bool is) { return is; });
    };
    std::fill_n(range(columns).begin(), columns.count, true);
    for (const Stage& stage : std::span(network_.stages).subspan(index + 1)) {
      const ColumnUse use = std::visit(ColumnUseOf{network_.width}, stage);
      if (std::ranges::any_of(use.reads, any_live)) return false;
      if (!Overlap(use.writes, columns)) continue;
      std::fill_n(range(use.writes).begin(), use.writes.count, false);
      if (!any_live(columns)) return true;
    }
    return !any_live(network_.output);
  }

  // Whether the norm that a stage writes to `out` can be left to a product that follows it.
  bool CanDefer(Columns out, int parts, size_t index) const {
    const Project* next = ProjectAt(index + 1);
    return next != nullptr && Same(next->in, out) && SuitsDeferredNorm(out, parts, index);
  }

  // The same for Experts, which can finish only a norm of the residual.
  bool CanDeferToExperts(Columns out, int parts, size_t index) const {
    if (index + 1 == network_.stages.size() || out.count % kColumnAlignment != 0) return false;
    const auto* next = std::get_if<Experts>(&network_.stages[index + 1]);
    return next != nullptr && Same(next->in, out) && Same(next->router_in, out) &&
           SuitsDeferredNorm(out, parts, index);
  }

  // Whether a norm fits a DeferredNorm, and no stage after the next reads it.
  bool SuitsDeferredNorm(Columns out, int parts, size_t index) const {
    return network_.dtype == DType::kBf16 && parts <= DeferredNorm::kMaxParts &&
           IsDead(out, index + 1);
  }

  static Fused Plan(const Project& project, const Convolve& convolve) {
    const bool fits =
        convolve.taps <= ProductFusion::kMaxTaps && Within(convolve.in, project.out) &&
        convolve.in.count % kColumnAlignment == 0 && project.out.count % kColumnAlignment == 0 &&
        !Overlap(convolve.out, project.in) && !Overlap(convolve.out, project.out);
    return fits ? Fused::kIntoPrevious : Fused::kNo;
  }

  // The stage must fit the GEMM's epilogue together with any Pointwise stages between the two. Only
  // the kernel for unquantised weights has activations.
  Fused PlanPointwise(size_t index) const {
    std::vector<Columns> ranges;
    for (; index > 0 && PointwiseAt(index) != nullptr; --index) {
      ranges.push_back(PointwiseAt(index)->columns);
    }
    const Project* project = ProjectAt(index);
    const auto fits = [&](Columns range) {
      return Within(range, project->out) && range.count % kColumnAlignment == 0 &&
             std::ranges::count_if(ranges, std::bind_front(Overlap, range)) == 1;
    };
    return project != nullptr && !project->weight.IsQuantized() &&
                   project->out.count % kColumnAlignment == 0 &&
                   ranges.size() <= ProductFusion::kMaxActivations &&
                   std::ranges::all_of(ranges, fits)
               ? Fused::kIntoPrevious
               : Fused::kNo;
  }

  Fused Plan(const Project& project, const Modulate& gate, size_t index) const {
    const Columns gates = {project.out.first, project.out.count / 2};
    const Columns values = {EndOf(gates), project.out.count - gates.count};
    const bool fits = gate.norm == GateNorm::kNone && gate.gate && Same(*gate.gate, gates) &&
                      Same(gate.in, values) && Same(gate.out, values) && IsDead(gates, index);
    return fits ? Fused::kIntoPrevious : Fused::kNo;
  }

  Fused Plan(const Project& project, const Normalize& norm, size_t index) const {
    const bool adds = norm.addend && Same(*norm.addend, project.out) &&
                      !Overlap(norm.out, project.in) &&
                      (Same(norm.out, project.out) || IsDead(project.out, index));
    if (!adds) return Fused::kNo;
    if (norm.weight.empty()) {
      const bool fits = network_.dtype == DType::kBf16 && norm.out.count % kColumnAlignment == 0 &&
                        IsDead(norm.out, index);
      return fits ? Fused::kIntoPrevious : Fused::kNo;
    }
    const int parts =
        ProductTiling::For(project.out.count, project.in.count, Epilogue::kAddToResidual, gpu_)
            .NormParts();
    const bool defers =
        CanDefer(norm.out, parts, index) || CanDeferToExperts(norm.out, parts, index);
    return defers ? Fused::kIntoBoth : Fused::kNo;
  }

  Fused Plan(const Experts& mixture, const Normalize& norm, size_t index) const {
    const bool fits = !norm.weight.empty() && norm.addend && Same(*norm.addend, mixture.out) &&
                      CanNormalize(mixture.out, network_.dtype) && IsDead(mixture.out, index);
    return fits ? Fused::kIntoPrevious : Fused::kNo;
  }

  Fused Plan(const Recur& recur, const Modulate& norm, size_t index) const {
    if (!HasOutputNorm(recur.op.spec, gpu_) || recur.fp32_out || norm.norm == GateNorm::kNone ||
        !norm.gate || !Same(norm.in, recur.out) || !Same(norm.out, recur.out)) {
      return Fused::kNo;
    }
    const int parts = norm.group / OutputNorm::kPartColumns;
    if (norm.group == recur.op.spec.value_dim && parts <= OutputNorm::kMaxHeadParts) {
      return Fused::kIntoPrevious;
    }
    return norm.group == norm.in.count && CanDefer(norm.out, parts, index) ? Fused::kIntoBoth
                                                                           : Fused::kNo;
  }

  const Network& network_;
  const Gpu& gpu_;
};

}  // namespace

std::vector<Fused> PlanFusion(const Network& network, const Gpu& gpu) {
  std::vector<Fused> plan(network.stages.size(), Fused::kNo);
  if (!HasDecodeProduct(network.dtype, gpu)) return plan;
  const FusionPlanner planner(network, gpu);
  for (size_t i = 1; i < plan.size(); ++i) plan[i] = planner.Plan(i);
  return plan;
}

}  // namespace rondo::cuda
