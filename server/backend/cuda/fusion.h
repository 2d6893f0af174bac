#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/network/product.h"
#include "kernels/cuda/output_norm.h"
#include "kernels/cuda/wide_product/launch.h"
#include "server/backend/cuda/fusion_plan.h"
#include "server/backend/cuda/handles.h"

namespace rondo::cuda {

// The neighbouring stages' work that is fused into the GEMM of a Project or an Experts stage.
struct FusedProduct {
  ProductFusion fusion;       // For decode's rows.
  int64_t window_offset = 0;  // Of its convolution's window in a slot, in floats.
  int convolved_rows = 0;     // The most rows of a batch whose convolution it runs.
  WideFusion prefill;  // For prefill's rows. Each batch sets its residual, and offsets its squares.
  bool follows_scan_norm = false;            // Whether a ScanNorm starts `prefill.input_norm`.
  const float* input_norm_weight = nullptr;  // Only Experts need it: see InputNorm.
};

// The gated norm that is fused into the kernels of a Recur stage, if any.
struct FusedNorm {
  OutputNorm decode;
  ScanNorm prefill;  // Each batch sets its pitch, and offsets its squares.
};

// Carries out PlanFusion: hands the arguments of each fused stage to the kernels that take it on.
// Stages are named by their index. Call Fuse for each in order, as it is bound.
class Fusion {
 public:
  Fusion(const Network& network, const Gpu& gpu);

  static int64_t MostBytes(int max_rows);
  absl::Status Allocate(int max_rows);

  // What the kernels of a Project or Experts, and of a Recur, take on. The references stay valid,
  // and are complete once all stages are bound. Arguments that depend on the batch are left out.
  const FusedProduct& OfProject(size_t index) const { return products_[index]; }
  const FusedNorm& OfRecur(size_t index) const { return output_norms_[index]; }

  // These return whether the stage is fused for decode's rows, and do nothing if it is not.
  bool Fuse(size_t index, const NormalizeArguments& arguments);
  bool Fuse(size_t index, const ModulateArguments& arguments);
  bool Fuse(size_t index, const ConvolveArguments& arguments, int64_t window_offset);
  bool Fuse(size_t index, const Transform& stage);

  // After Fuse: whether the GEMM before the stage takes it on for prefill's rows too. For a
  // Normalize, that may mean only the addition to the residual.
  bool FusesPrefill(size_t index) const {
    return index > 0 && products_[index - 1].prefill.epilogue != Epilogue::kStore;
  }

  // Whether a fused Normalize needs no kernel of its own for any row.
  bool FusesWholeNorm(size_t index) const {
    const bool only_adds = plan_[index] == Fused::kIntoPrevious;
    return FollowsExperts(index) || (only_adds && FusesPrefill(index)) ||
           products_[index - 1].prefill.output_norm.squares != nullptr;
  }

 private:
  bool FollowsExperts(size_t index) const {
    return std::holds_alternative<Experts>(network_.stages[index - 1]);
  }

  void FusePrefill(size_t index, Epilogue epilogue);
  bool CanShareWideNorm(size_t index) const;
  DeferredNorm Defer(size_t index, int parts, int columns, float epsilon);

  const Network& network_;
  const Gpu gpu_;
  const std::vector<Fused> plan_;
  std::vector<FusedProduct> products_;  // This and the next have a place for every stage.
  std::vector<FusedNorm> output_norms_;
  // Partial sums of squares. Norms alternate between the two, because one GEMM may read those of
  // one norm while it writes those of the next.
  DeviceArray<float> squares_[2];
  int deferred_norms_ = 0;
};

}  // namespace rondo::cuda
