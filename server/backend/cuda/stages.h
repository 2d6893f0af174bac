// A network's stages with their weights on the device, ready to be enqueued for any batch.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/network/launch.h"
#include "kernels/network.h"
#include "kernels/round_up.h"
#include "server/backend/cuda/batch_plan.h"
#include "server/backend/cuda/fusion.h"
#include "server/backend/cuda/gemm.h"
#include "server/backend/cuda/page_tables.h"
#include "server/backend/cuda/state_copier.h"
#include "server/backend/cuda/weights.h"

namespace rondo::cuda {

// A batch, as stages see it. Pointers are the device's.
struct Pass {
  struct Group {
    const Segment* segments = nullptr;
    int count = 0;
    int longest = 0;
  };

  Gpu gpu;
  Rows rows;
  // The first `fused_rows` rows take decode's GEMMs and fused kernels, and the others take
  // prefill's. They are the decode group's rows. It is 0 without HasDecodeProduct, and in a batch
  // with a prefill if the network does not ask for `same_bits`.
  int fused_rows;
  float* residual;
  float* pool;
  Group decode;
  Group prefill;
  // How the recurrences run the prefill group, or null if there is no recurrence or no prefill. On
  // the device, its segments follow the group's.
  const BatchPlan* scan;
  Slot workspace;
  Checkpoints checkpoints;  // Of the prefill group.
  AttentionBatch attention;
  RowPlaces in_rings;       // For a layer with a window, in place of those in `attention`.
  bool state_only = false;  // Set for the last stage that runs in a batch that OnlyStoresState.
  Gemm& gemm;
  Queue queue;
};

// In elements. Every row starts a cache line.
inline int64_t RowStride(const Network& network) { return RoundUp(network.width, 64); }

using BoundStage = std::function<absl::Status(const Pass&)>;

// The network's stages, and then for a language model one that keeps each session's last output.
// Also fills in state.recurrences from state.layout. The stages point into `weights` and `fusion`.
absl::StatusOr<std::vector<BoundStage>> BindStages(const Network& network, int max_tokens,
                                                   BoundLayout& state, Weights& weights,
                                                   Fusion& fusion,
                                                   const Weights::Progress& progress);

}  // namespace rondo::cuda
