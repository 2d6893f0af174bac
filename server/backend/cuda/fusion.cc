#include "server/backend/cuda/fusion.h"

#include <variant>

#include "absl/status/status_macros.h"
#include "kernels/cuda/network/quantized_product.h"

namespace rondo::cuda {
namespace {

// The partial sums of a batch's decode rows come first, and then those of its prefill rows.
int64_t MostSquares(int max_rows) {
  return int64_t{max_rows + WideNorm::PitchFor(1)} * DeferredNorm::kMaxParts;
}

}  // namespace

Fusion::Fusion(const Network& network, const Gpu& gpu)
    : network_(network),
      gpu_(gpu),
      plan_(PlanFusion(network, gpu)),
      products_(plan_.size()),
      output_norms_(plan_.size()) {}

int64_t Fusion::MostBytes(int max_rows) { return 2 * MostSquares(max_rows) * SizeOf(DType::kFp32); }

absl::Status Fusion::Allocate(int max_rows) {
  for (DeviceArray<float>& squares : squares_) {
    ABSL_ASSIGN_OR_RETURN(squares, AllocateDevice<float>(MostSquares(max_rows), "norms"));
  }
  return absl::OkStatus();
}

bool Fusion::Fuse(size_t index, const NormalizeArguments& arguments) {
  if (plan_[index] == Fused::kNo) return false;
  ProductFusion& fusion = products_[index - 1].fusion;
  fusion.epilogue = Epilogue::kAddToResidual;
  fusion.normalize = arguments;
  if (FollowsExperts(index)) return true;
  const auto& project = std::get<Project>(network_.stages[index - 1]);
  FusePrefill(index, Epilogue::kAddToResidual);
  WideFusion& prefill = products_[index - 1].prefill;
  prefill.addend_scale = arguments.addend_scale;
  if (plan_[index] == Fused::kIntoPrevious) return true;
  const int parts =
      ProductTiling::For(project.out.count, project.in.count, fusion.epilogue, gpu_).NormParts();
  fusion.squares = Defer(index, parts, arguments.out.count, arguments.epsilon).squares;
  if (arguments.out.count <= DeferredNorm::kMaxParts * WideNorm::kPartColumns &&
      CanShareWideNorm(index - 1) && CanShareWideNorm(index + 1)) {
    prefill.output_norm = products_[index + 1].prefill.input_norm = {
        fusion.squares, arguments.weight, arguments.out.first, arguments.epsilon};
  }
  products_[index + 1].input_norm_weight = arguments.weight;
  return true;
}

bool Fusion::Fuse(size_t index, const ModulateArguments& arguments) {
  if (plan_[index] == Fused::kNo) return false;
  if (arguments.norm == GateNorm::kNone) {
    products_[index - 1].fusion.epilogue = Epilogue::kGate;
    products_[index - 1].fusion.gate = arguments;
    if (arguments.activation == Activation::kSilu) FusePrefill(index, Epilogue::kGate);
    return true;
  }
  auto& [decode, prefill] = output_norms_[index - 1];
  decode = {.weight = arguments.weight,
            .gate = arguments.gate * SizeOf(network_.dtype),
            .activation = arguments.activation,
            .norm = arguments.norm,
            .epsilon = arguments.epsilon};
  if (plan_[index] == Fused::kIntoPrevious) return true;
  decode.deferred =
      Defer(index, arguments.group / OutputNorm::kPartColumns, arguments.group, arguments.epsilon);
  if (HasScanNorm(std::get<Recur>(network_.stages[index - 1]).op.spec, gpu_) &&
      arguments.norm == GateNorm::kAfterGate && arguments.activation == Activation::kSilu &&
      CanShareWideNorm(index + 1)) {
    prefill = {.weight = decode.weight, .gate = decode.gate, .squares = decode.deferred.squares};
    products_[index + 1].prefill.input_norm = {.squares = prefill.squares,
                                               .epsilon = arguments.epsilon};
    products_[index + 1].follows_scan_norm = true;
  }
  return true;
}

bool Fusion::Fuse(size_t index, const ConvolveArguments& arguments, int64_t window_offset) {
  if (plan_[index] == Fused::kNo) return false;
  products_[index - 1].fusion.epilogue = Epilogue::kConvolve;
  products_[index - 1].fusion.convolve = arguments;
  products_[index - 1].window_offset = window_offset;
  const auto& project = std::get<Project>(network_.stages[index - 1]);
  const ProductTiling tiling =
      ProductTiling::For(project.out.count, project.in.count, Epilogue::kConvolve, gpu_);
  products_[index - 1].convolved_rows =
      project.weight.IsQuantized() ? kMaxQuantizedConvolvedRows : tiling.MostConvolvedRows();
  return true;
}

bool Fusion::Fuse(size_t index, const Transform& stage) {
  if (plan_[index] == Fused::kNo) return false;
  size_t product = index - 1;
  while (plan_[product] != Fused::kNo) --product;
  products_[product].fusion.activations.at(index - 1 - product) = std::get<Pointwise>(stage.kind);
  for (FusedProduct& each : products_) each.fusion.may_activate = true;
  return true;
}

void Fusion::FusePrefill(size_t index, Epilogue epilogue) {
  const auto& project = std::get<Project>(network_.stages[index - 1]);
  if (HasWideProduct(network_.dtype, project.in, project.out, gpu_)) {
    products_[index - 1].prefill.epilogue = epilogue;
  }
}

// A short prefill with quantised weights takes the decode kernel, which has no WideNorm.
bool Fusion::CanShareWideNorm(size_t index) const {
  const auto* project = std::get_if<Project>(&network_.stages[index]);
  return project != nullptr && HasWideProduct(network_.dtype, project->in, project->out, gpu_) &&
         !project->weight.IsQuantized();
}

DeferredNorm Fusion::Defer(size_t index, int parts, int columns, float epsilon) {
  return products_[index + 1].fusion.input_norm = {squares_[deferred_norms_++ % 2].get(), parts,
                                                   columns, epsilon};
}

}  // namespace rondo::cuda
