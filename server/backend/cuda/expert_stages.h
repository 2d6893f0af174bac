// Binds Experts and ProjectHeads, the stages that run as grouped GEMMs.
// kernels/cuda/experts/panels.h has the layout of their weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/cuda/experts/launch.h"
#include "kernels/network.h"
#include "server/backend/cuda/stages.h"
#include "server/backend/cuda/weights.h"

namespace rondo::cuda {

// Packs the matrices on all cores, and copies them to the current device.
absl::StatusOr<ExpertPanels> AddPanels(std::span<const Matrix* const> matrices, bool gated,
                                       DType dtype, Weights& weights,
                                       const Weights::Progress& progress);

// Copies all of a stage's weights to the device, except for the router's.
absl::StatusOr<ExpertsLayer> AddExperts(const Experts& stage, DType dtype, Weights& weights,
                                        const Weights::Progress& progress);

// The stages of one network share a workspace, which `weights` owns.
class ExpertsBinder {
 public:
  ExpertsBinder(const Network& network, int max_tokens, Weights& weights,
                const Weights::Progress& progress)
      : network_(network), max_tokens_(max_tokens), weights_(weights), progress_(progress) {}

  // The device memory needed beyond the weights as they are stored: scales, padding and workspace.
  static int64_t MostBytes(const Network& network, int max_tokens);

  // The bound stage keeps a reference to `fused`, which binding later stages may still change.
  absl::StatusOr<BoundStage> Bind(const Experts& stage, const FusedProduct& fused);
  absl::StatusOr<BoundStage> Bind(const ProjectHeads& stage);

 private:
  const Network& network_;
  const int max_tokens_;
  Weights& weights_;
  const Weights::Progress& progress_;
  std::byte* workspace_ = nullptr;
};

}  // namespace rondo::cuda
