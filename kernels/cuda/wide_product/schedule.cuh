// A block's view of a wide product: its tiles, its shared memory, and its place in the ring.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cutlass/arch/barrier.h"
#include "kernels/cuda/mma/fragments.cuh"
#include "kernels/cuda/wide_product/arguments.h"
#include "kernels/round_up.h"

namespace rondo::cuda::wide {

struct Barriers {
  cutlass::arch::ClusterTransactionBarrier loaded[kMaxStages];
  cutlass::arch::ClusterBarrier consumed[kMaxStages];  // By the whole cluster.
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

// Among those that multiply.
__device__ __forceinline__ int MultiplyingWarp() { return (threadIdx.x - kWarpgroupThreads) / 32; }

template <int Outputs>
class Schedule {
 public:
  static constexpr int kBoxes = BoxesOfStage(Outputs);

  __device__ Schedule(const Arguments& arguments, std::byte* memory)
      : arguments_(arguments), memory_(memory) {}

  // The block's place in its cluster.
  __device__ int rank_down() const { return blockIdx.x & (arguments_.tiling.cluster_rows - 1); }
  __device__ int rank_across() const {
    return blockIdx.x & (arguments_.tiling.cluster_outputs - 1);
  }

  template <typename Visit>
  __device__ __forceinline__ void ForEachPatch(Visit visit) const {
    const int patches = arguments_.patch_rows * arguments_.patch_columns;
    const int clusters = __clusterGridDimInClusters().x;
    for (int patch = __clusterIdx().x; patch < patches; patch += clusters) visit(patch);
  }

  // The first row and the first result of the block's tile in a patch.
  __device__ int2 CornerOf(unsigned patch) const {
    const WideTiling& tiling = arguments_.tiling;
    const unsigned band_size = arguments_.band_patches * arguments_.patch_columns;
    const unsigned top = patch / band_size * arguments_.band_patches;
    const unsigned height = min(arguments_.band_patches, arguments_.patch_rows - top);
    const int down = top + patch % band_size % height;
    const int across = patch % band_size / height;
    return {(down * tiling.cluster_rows + rank_down()) * tiling.rows,
            (across * tiling.cluster_outputs + rank_across()) * arguments_.TileColumns()};
  }

  __device__ int steps() const {
    return CeilDiv(arguments_.product.in_columns.count, kBoxes * kBoxColumns);
  }

  // The current stage has its boxes of weights, then those of inputs, and then any squares of those
  // inputs, as [part, row].
  __device__ std::byte* Weights(int box) const {
    return memory_ + kBarrierBytes + stage_ * arguments_.stage_bytes + box * Outputs * kBoxRowBytes;
  }
  __device__ std::byte* Inputs(int box) const {
    return Weights(kBoxes) + box * arguments_.tiling.rows * kBoxRowBytes;
  }
  __device__ float* Squares() const { return reinterpret_cast<float*>(Inputs(kBoxes)); }

  // The multiplying warp's own. They follow the ring.
  __device__ ResidualPiece& residual_piece() const {
    std::byte* const pieces = memory_ + kBarrierBytes + arguments_.stages * arguments_.stage_bytes;
    return reinterpret_cast<ResidualPiece*>(pieces)[MultiplyingWarp()];
  }

  // For the two feeding threads: waits for the stage, and returns what their copies complete.
  __device__ uint64_t* Acquire(int bytes_of_box) const {
    barriers().consumed[stage_].wait(phase_ ^ 1);
    barriers().loaded[stage_].arrive_and_expect_tx(kBoxes * bytes_of_box);
    return reinterpret_cast<uint64_t*>(&barriers().loaded[stage_]);
  }

  // For the multiplying warps.
  __device__ void Await() const { barriers().loaded[stage_].wait(phase_); }
  __device__ void ReleasePrevious() const {
    const int stage = (stage_ == 0 ? arguments_.stages : stage_) - 1;
    barriers().consumed[stage].arrive(Lane(), Lane() < arguments_.ClusterSize());
  }

  __device__ void Advance() {
    if (++stage_ < arguments_.stages) return;
    stage_ = 0;
    phase_ ^= 1;
  }

 private:
  __device__ Barriers& barriers() const { return *reinterpret_cast<Barriers*>(memory_); }

  const Arguments& arguments_;
  std::byte* const memory_;
  int stage_ = 0;
  int phase_ = 0;
};

}  // namespace rondo::cuda::wide
