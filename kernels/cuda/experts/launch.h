// The Experts stage of kernels/network.h (a mixture of experts) on the GPU, from the router's
// logits on. ProjectHeads is here too, because it uses the same grouped GEMM. arguments.h lists the
// kernels.
//
// Pointers are the device's, and the launcher only enqueues work. Its grids depend on the number of
// rows alone, so a CUDA graph can replay it whichever experts the rows choose. A row's result does
// not depend on the other rows.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/deferred_norm.h"
#include "kernels/cuda/experts/panels.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/network/launch.h"
#include "kernels/routing.h"

namespace rondo::cuda {

// One projection of all the experts.
struct ExpertPanels {
  PanelLayout layout;
  const std::byte* data;
};

struct ExpertsLayer {
  Routing routing;
  const float* bias;  // Or null.
  ExpertPanels up;
  ExpertPanels down;
  int in;  // First columns in a row.
  int out;
};

// A DeferredNorm of the layer's input, in bf16. The router's GEMM finishes it for the logits. For
// the experts' input, the kernel that routes computes it again from the residual.
struct InputNorm {
  DeferredNorm deferred;
  const float* residual;
  const float* weight;
  int rows = 0;  // It applies to the batch's first so many. The others are already normalised.
};

struct ExpertsBatch {
  Gpu gpu;
  Rows rows;
  Rows logits;  // In fp32, from the first column on.
  // Marks the rows of padding, which take no experts and give zeros. May be null.
  const TokenPlace* places;
  std::byte* workspace;  // Aligned to 256 bytes. Layers may share it.
  // If it has a residual, the last kernel also runs this stage, whose addend is the layer's output.
  // That output is then not stored, and must satisfy CanNormalize. The stage's `rows` are ignored.
  NormalizeArguments normalize = {};
  InputNorm input_norm = {};
};

inline constexpr int kMaxNormalizedColumns = 8192;

constexpr bool CanNormalize(Columns out, DType dtype) {
  return dtype != DType::kFp32 && out.count % kColumnAlignment == 0 &&
         out.count <= kMaxNormalizedColumns;
}

// For batches of up to so many rows.
int64_t ExpertsWorkspaceBytes(const ExpertsLayer& layer, int rows);

cudaError_t LaunchExperts(const ExpertsLayer& layer, const ExpertsBatch& batch, Queue queue);

// Each head is one of the experts of `weights`. The sizes of both its input and its output are
// multiples of kColumnAlignment.
struct HeadsLayer {
  ExpertPanels weights;
  int heads;
  int in;  // First columns in a row.
  int out;
};

cudaError_t LaunchProjectHeads(const HeadsLayer& layer, const Rows& rows, const Gpu& gpu,
                               Queue queue);

}  // namespace rondo::cuda
