// A block's view of the prefill GEMM (kernel.cuh): its tile scheduler, the layout of its shared
// memory, and its place in the ring of stages.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cutlass/arch/barrier.h"
#include "kernels/cuda/mma/fragments.cuh"
#include "kernels/cuda/mma/pipeline_state.cuh"
#include "kernels/cuda/wide_product/arguments.h"
#include "kernels/round_up.h"

namespace rondo::cuda::wide {

struct Barriers {
  cutlass::arch::ClusterTransactionBarrier loaded[kMaxStages];
  cutlass::arch::ClusterBarrier consumed[kMaxStages];  // By the whole cluster.
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

// The warp's index among the consumers, which follow the producers' warpgroup.
__device__ __forceinline__ int ConsumerWarp() { return (threadIdx.x - kWarpgroupThreads) / 32; }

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
  __device__ __forceinline__ void ForEachClusterTile(Visit visit) const {
    const int cluster_tiles = arguments_.cluster_tiles_down * arguments_.cluster_tiles_across;
    const int clusters = __clusterGridDimInClusters().x;
    for (int cluster_tile = __clusterIdx().x; cluster_tile < cluster_tiles;
         cluster_tile += clusters)
      visit(cluster_tile);
  }

  // The first row and the first column of the block's own tile.
  __device__ int2 OriginOf(unsigned cluster_tile) const {
    const WideTiling& tiling = arguments_.tiling;
    const unsigned band_size = arguments_.band_height * arguments_.cluster_tiles_across;
    const unsigned top = cluster_tile / band_size * arguments_.band_height;
    const unsigned height = min(arguments_.band_height, arguments_.cluster_tiles_down - top);
    const int down = top + cluster_tile % band_size % height;
    const int across = cluster_tile % band_size / height;
    return {(down * tiling.cluster_rows + rank_down()) * tiling.rows,
            (across * tiling.cluster_outputs + rank_across()) * arguments_.TileColumns()};
  }

  __device__ int steps() const {
    return CeilDiv(arguments_.product.in_columns.count, kBoxes * kBoxColumns);
  }

  // The current stage has its boxes of weights, then those of inputs, and then any squares of those
  // inputs, as [part, row].
  __device__ std::byte* Weights(int box) const {
    return memory_ + kBarrierBytes + state_.stage * arguments_.stage_bytes +
           box * Outputs * kBoxRowBytes;
  }
  __device__ std::byte* Inputs(int box) const {
    return Weights(kBoxes) + box * arguments_.tiling.rows * kBoxRowBytes;
  }
  __device__ float* Squares() const { return reinterpret_cast<float*>(Inputs(kBoxes)); }

  // Each consumer warp has one. They lie after the ring.
  __device__ ResidualPiece& residual_piece() const {
    std::byte* const pieces = memory_ + kBarrierBytes + arguments_.stages * arguments_.stage_bytes;
    return reinterpret_cast<ResidualPiece*>(pieces)[ConsumerWarp()];
  }

  // For the two producers: waits until the stage is free, and returns the mbarrier for their
  // copies.
  __device__ uint64_t* Acquire(int bytes_of_box) const {
    barriers().consumed[state_.stage].wait(state_.phase ^ 1);
    barriers().loaded[state_.stage].arrive_and_expect_tx(kBoxes * bytes_of_box);
    return reinterpret_cast<uint64_t*>(&barriers().loaded[state_.stage]);
  }

  // For the consumers.
  __device__ void Await() const { barriers().loaded[state_.stage].wait(state_.phase); }
  __device__ void ReleasePrevious() const {
    const int stage = (state_.stage == 0 ? arguments_.stages : state_.stage) - 1;
    barriers().consumed[stage].arrive(Lane(), Lane() < arguments_.ClusterSize());
  }

  __device__ void Advance() { state_.Advance(arguments_.stages); }

 private:
  __device__ Barriers& barriers() const { return *reinterpret_cast<Barriers*>(memory_); }

  const Arguments& arguments_;
  std::byte* const memory_;
  PipelineState state_;
};

}  // namespace rondo::cuda::wide
