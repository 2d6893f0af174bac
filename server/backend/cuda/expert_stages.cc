#include "server/backend/cuda/expert_stages.h"

#include <algorithm>
#include <thread>
#include <variant>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/cuda/network/unsplit_product.h"
#include "kernels/round_up.h"
#include "server/base/task_pool.h"

namespace rondo::cuda {
namespace {

std::vector<const Matrix*> OfEachExpert(const Experts& stage, Matrix Expert::* part) {
  std::vector<const Matrix*> matrices;
  matrices.reserve(stage.experts.size());
  for (const Expert& expert : stage.experts) matrices.push_back(&(expert.*part));
  return matrices;
}

// The layer's sizes and layouts, with no weights yet.
ExpertsLayer ShapeOfExperts(const Experts& stage, DType dtype) {
  const bool gated = stage.experts.front().gated();
  return {.routing = stage.routing,
          .up = {PanelLayout::For(OfEachExpert(stage, &Expert::up), gated, dtype)},
          .down = {PanelLayout::For(OfEachExpert(stage, &Expert::down), false, dtype)},
          .in = stage.in.first,
          .out = stage.out.first};
}

// A workspace starts with the router's logits.
int LogitsStride(const Routing& routing) { return RoundUp(routing.logits(), kColumnAlignment); }

int64_t LogitsBytes(const Routing& routing, int tokens) {
  return RoundUp(SizeOf(DType::kFp32) * tokens * LogitsStride(routing), 256);
}

int64_t SharedWorkspaceBytes(const Network& network, int tokens) {
  int64_t bytes = 0;
  for (const Stage& stage : network.stages) {
    const auto* mixture = std::get_if<Experts>(&stage);
    if (mixture == nullptr) continue;
    bytes =
        std::max(bytes, LogitsBytes(mixture->routing, tokens) +
                            ExpertsWorkspaceBytes(ShapeOfExperts(*mixture, network.dtype), tokens));
  }
  return bytes;
}

// Computes the router's logits. Decode's rows and prefill's have a GEMM each, as in a Project.
// Prefill's is the decode kernel without split-K, because the prefill kernel has no fp32 outputs,
// and cuBLASLt takes three times as long for a long prefill.
absl::Status ScoreExperts(const Product& all, const DeferredNorm& input_norm, const Pass& pass) {
  Product part = all;
  part.in.count = part.out.count = pass.fused_rows;
  if (part.in.count > 0) {
    ABSL_RETURN_IF_ERROR(pass.gemm.Enqueue(part, pass.queue, {.input_norm = input_norm}));
  }
  part.in.data = all.in.At(pass.fused_rows, 0);
  part.out.data = all.out.At(pass.fused_rows, 0);
  part.in.count = part.out.count = all.in.count - pass.fused_rows;
  if (part.in.count == 0) return absl::OkStatus();
  if (!pass.gemm.CanFuse(part)) return pass.gemm.EnqueuePrefill(part, pass.queue);
  return Check(LaunchUnsplitProduct(part, pass.gpu, pass.queue), "multiply matrices");
}

}  // namespace

absl::StatusOr<ExpertPanels> AddPanels(std::span<const Matrix* const> matrices, bool gated,
                                       DType dtype, Weights& weights,
                                       const Weights::Progress& progress) {
  constexpr std::string_view kAction = "copy weights to the GPU";
  const PanelLayout layout = PanelLayout::For(matrices, gated, dtype);
  const int64_t bytes = layout.expert_bytes();
  ABSL_ASSIGN_OR_RETURN(std::byte * data, weights.Reserve(bytes * std::ssize(matrices)));
  int device = 0;
  ABSL_RETURN_IF_ERROR(Check(cudaGetDevice(&device), kAction));

  // More threads than this would only wait for the bus.
  constexpr size_t kMaxThreads = 16;
  const size_t threads = std::clamp<size_t>(std::thread::hardware_concurrency(), 1,
                                            std::min(kMaxThreads, matrices.size()));
  const auto copy_share = [&](size_t first) {
    cudaError_t error = cudaSetDevice(device);
    std::vector<std::byte> panels(bytes);
    for (size_t i = first; error == cudaSuccess && i < matrices.size(); i += threads) {
      PackPanels(layout, *matrices[i], panels);
      error = cudaMemcpyAsync(data + i * bytes, panels.data(), bytes, cudaMemcpyHostToDevice,
                              cudaStreamPerThread);
      if (error == cudaSuccess) error = cudaStreamSynchronize(cudaStreamPerThread);
    }
    return error;
  };
  std::vector<cudaError_t> errors(threads);
  TaskPool("rondo-experts", threads - 1).Share(threads, threads - 1, [&](size_t share) {
    errors[share] = copy_share(share);
  });
  for (const cudaError_t error : errors) ABSL_RETURN_IF_ERROR(Check(error, kAction));
  for (const Matrix* matrix : matrices) progress(WeightBytes(*matrix, dtype));
  return ExpertPanels{layout, data};
}

absl::StatusOr<ExpertsLayer> AddExperts(const Experts& stage, DType dtype, Weights& weights,
                                        const Weights::Progress& progress) {
  ExpertsLayer layer = ShapeOfExperts(stage, dtype);
  ABSL_ASSIGN_OR_RETURN(layer.bias, weights.Add(stage.bias));
  ABSL_ASSIGN_OR_RETURN(layer.up, AddPanels(OfEachExpert(stage, &Expert::up), layer.up.layout.gated,
                                            dtype, weights, progress));
  ABSL_ASSIGN_OR_RETURN(
      layer.down, AddPanels(OfEachExpert(stage, &Expert::down), false, dtype, weights, progress));
  return layer;
}

int64_t ExpertsBinder::MostBytes(const Network& network, int max_tokens) {
  int64_t bytes = SharedWorkspaceBytes(network, max_tokens);
  for (const Stage& stage : network.stages) {
    const auto* mixture = std::get_if<Experts>(&stage);
    if (mixture == nullptr) continue;
    const ExpertsLayer layer = ShapeOfExperts(*mixture, network.dtype);
    for (const Expert& expert : mixture->experts) {
      bytes += layer.up.layout.expert_bytes() - WeightBytes(expert.up, network.dtype) +
               layer.down.layout.expert_bytes() - WeightBytes(expert.down, network.dtype);
    }
  }
  return bytes;
}

absl::StatusOr<BoundStage> ExpertsBinder::Bind(const Experts& stage, const FusedProduct& fused) {
  if (workspace_ == nullptr) {
    ABSL_ASSIGN_OR_RETURN(workspace_,
                          weights_.Reserve(SharedWorkspaceBytes(network_, max_tokens_)));
  }
  const int stride = LogitsStride(stage.routing);
  Matrix padded = stage.router;
  padded.blocks.push_back({.rows = stride - padded.rows()});
  ABSL_ASSIGN_OR_RETURN(const std::byte* router,
                        weights_.Add(padded, network_.dtype, [](int64_t) {}));
  progress_(WeightBytes(stage.router, network_.dtype));
  ABSL_ASSIGN_OR_RETURN(const ExpertsLayer layer,
                        AddExperts(stage, network_.dtype, weights_, progress_));

  return
      [=, &fused, in = stage.router_in, workspace = workspace_](const Pass& pass) -> absl::Status {
        const ProductFusion& fusion = fused.fusion;
        const Rows logits = {DType::kFp32, workspace, stride, pass.rows.count};
        ABSL_RETURN_IF_ERROR(ScoreExperts({router, nullptr, pass.rows, in, logits, {0, stride}},
                                          fusion.input_norm, pass));
        ExpertsBatch batch = {.gpu = pass.gpu,
                              .rows = pass.rows,
                              .logits = logits,
                              .places = pass.attention.places,
                              .workspace = workspace + LogitsBytes(layer.routing, logits.count)};
        if (fusion.input_norm.parts > 0) {
          batch.input_norm = {fusion.input_norm, pass.residual, fused.input_norm_weight,
                              pass.fused_rows};
        }
        if (fusion.epilogue == Epilogue::kAddToResidual) {
          batch.normalize = fusion.normalize;
          batch.normalize.residual = pass.residual;
        }
        return Check(LaunchExperts(layer, batch, pass.queue), "launch a kernel");
      };
}

absl::StatusOr<BoundStage> ExpertsBinder::Bind(const ProjectHeads& stage) {
  std::vector<const Matrix*> matrices;
  matrices.reserve(stage.weights.size());
  for (const Matrix& matrix : stage.weights) matrices.push_back(&matrix);
  HeadsLayer layer = {
      .heads = static_cast<int>(matrices.size()), .in = stage.in.first, .out = stage.out.first};
  ABSL_ASSIGN_OR_RETURN(layer.weights,
                        AddPanels(matrices, false, network_.dtype, weights_, progress_));
  return [layer](const Pass& pass) {
    return Check(LaunchProjectHeads(layer, pass.rows, pass.gpu, pass.queue), "launch a kernel");
  };
}

}  // namespace rondo::cuda
