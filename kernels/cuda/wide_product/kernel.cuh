// The GEMM for a prefill's rows, on Hopper:
//
//   out[M, N] = epilogue(in[M, K] · weight[N, K]ᵀ + bias)        M rows, K inputs and N outputs
//
// If the input has a WideNorm, each row's sums are divided by its RMS before the bias is added.
//
// Work. The kernel is persistent and warp-specialised, and clusters take their tiles round-robin
// (schedule.cuh). A tile is 64 or 128 rows by 32 to 256 outputs. In a block, one producer warp
// loads weights into a ring of stages by TMA, starting before the previous kernel has ended, and
// another loads the inputs. One or two consumer warpgroups multiply 64 rows each. A consumer rounds
// a finished tile into spare registers and starts the next at once. It writes the finished one a
// piece at a time (results.cuh), between the wgmmas of the next.
//
// Precision. 16-bit operands and fp32 sums, 16 inputs at a time, from the first input to the last.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/barrier.h"
#include "cutlass/arch/reg_reconfig.h"
#include "kernels/cuda/mma/warpgroup.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/wide_product/results.cuh"

namespace rondo::cuda::wide {

// Copies a box to the same place in each of one or two blocks.
__device__ __forceinline__ void CopyBox(const CUtensorMap& map, int column, int row, std::byte* to,
                                        uint64_t* barrier, int multicast_blocks,
                                        cute::TMA::CacheHintSm90 hint) {
  const auto policy = static_cast<uint64_t>(hint);
  if (multicast_blocks == 1) {
    cute::SM90_TMA_LOAD_2D::copy(&map, barrier, policy, to, column, row);
  } else {
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, barrier, 0b11, policy, to, column, row);
  }
}

// If a cluster's two blocks have different rows, each loads half of the weights for both.
template <int Outputs>
__device__ __forceinline__ void ProduceWeights(const Arguments& arguments, Schedule<Outputs> ring) {
  using enum cute::TMA::CacheHintSm90;
  const int multicast_blocks = arguments.tiling.cluster_rows;
  const int lower_half = arguments.gated ? arguments.product.out_columns.count : Outputs / 2;
  // Weights that are read once should not push the activations out of the L2 cache.
  const auto hint = arguments.cluster_tiles_down == 1 ? EVICT_FIRST : EVICT_NORMAL;
  const int copies = arguments.WeightCopies();
  ring.ForEachClusterTile([&](int cluster_tile) {
    const int first = ring.OriginOf(cluster_tile).y;
    for (int step = 0; step < ring.steps(); ++step, ring.Advance()) {
      uint64_t* barrier = ring.Acquire(Outputs * kBoxRowBytes);
#pragma unroll 1
      for (int half = ring.rank_down(); half < copies; half += multicast_blocks) {
#pragma unroll
        for (int box = 0; box < ring.kBoxes; ++box) {
          CopyBox(arguments.weight, (step * ring.kBoxes + box) * kBoxColumns,
                  first + half * lower_half, ring.Weights(box) + half * Outputs / 2 * kBoxRowBytes,
                  barrier, multicast_blocks, hint);
        }
      }
    }
  });
}

// If a cluster's two blocks have different outputs, each loads half of the inputs for both.
template <int Outputs>
__device__ __forceinline__ void ProduceInputs(const Arguments& arguments, Schedule<Outputs> ring) {
  const WideTiling& tiling = arguments.tiling;
  const int row_bytes = kBoxRowBytes + (arguments.HasInputNorm() ? kBoxParts * sizeof(float) : 0);
  const int own = tiling.rows / tiling.cluster_outputs * ring.rank_across();
  ring.ForEachClusterTile([&](int cluster_tile) {
    const int first = ring.OriginOf(cluster_tile).x;
    AwaitResults();
    for (int step = 0; step < ring.steps(); ++step, ring.Advance()) {
      uint64_t* barrier = ring.Acquire(tiling.rows * row_bytes);
#pragma unroll
      for (int box = 0; box < ring.kBoxes; ++box) {
        CopyBox(arguments.in, (step * ring.kBoxes + box) * kBoxColumns, first + own,
                ring.Inputs(box) + own * kBoxRowBytes, barrier, tiling.cluster_outputs,
                cute::TMA::CacheHintSm90::EVICT_NORMAL);
      }
      if (!arguments.HasInputNorm()) continue;
      CopyBox(arguments.squares, first * kElementsPerFloat, step * ring.kBoxes * kBoxParts,
              reinterpret_cast<std::byte*>(ring.Squares()), barrier, 1,
              cute::TMA::CacheHintSm90::EVICT_NORMAL);
    }
  });
}

// Finishes the RMS norm of a warpgroup's inputs. Four lanes share two rows, and each of them adds
// up the even or the odd partial sums of one row.
template <int Outputs>
class InputNorm {
 public:
  // Loads this stage's partial sums, and adds those of the stage before, so that the loads overlap
  // the wgmmas.
  __device__ __forceinline__ void LoadStage(const Arguments& arguments,
                                            const Schedule<Outputs>& ring) {
    AddLoaded();
    static_assert(kBoxParts == 2);
    const int row = ConsumerWarp() * kMmaRows + LaneRow(Lane() / 2 % 2);
#pragma unroll
    for (int box = 0; box < ring.kBoxes; ++box) {
      loaded_[box] = ring.Squares()[(box * kBoxParts + Lane() % 2) * arguments.tiling.rows + row];
    }
  }

  __device__ __forceinline__ void Divide(const Arguments& arguments, Accumulator<Outputs>& sums) {
    AddLoaded();
    const float squares = squares_ + __shfl_xor_sync(~0U, squares_, 1);
    const float factor = rsqrtf(__fdividef(squares, arguments.product.in_columns.count) +
                                arguments.input_norm.epsilon);
    const float factors[2] = {__shfl_sync(~0U, factor, 0, 4), __shfl_sync(~0U, factor, 2, 4)};
#pragma unroll
    for (int i = 0; i < sums.kValues; ++i) {
      sums.values[i] = __fmul_rn(sums.values[i], factors[HalfOf(i)]);
    }
  }

 private:
  __device__ __forceinline__ void AddLoaded() {
    for (const float part : loaded_) squares_ += part;
  }

  float loaded_[BoxesOfStage(Outputs)] = {};
  float squares_ = 0;
};

template <typename Element, int Outputs>
__device__ __forceinline__ void Consume(const Arguments& arguments, Schedule<Outputs> ring,
                                        int warpgroup) {
  TileWriter<Element, Outputs> writer(arguments, ring);
  Accumulator<Outputs> sums;
  ring.ForEachClusterTile([&](int cluster_tile) {
    InputNorm<Outputs> norm;
#pragma unroll 1
    for (int step = 0; step < ring.steps(); ++step, ring.Advance()) {
      ring.Await();
      if (arguments.HasInputNorm()) norm.LoadStage(arguments, ring);
      cute::warpgroup_arrive();
#pragma unroll
      for (int box = 0; box < ring.kBoxes; ++box) {
        const uint64_t in =
            DescribeRows(ring.Inputs(box) + warpgroup * kWarpgroupRows * kBoxRowBytes);
        const uint64_t weights = DescribeRows(ring.Weights(box));
#pragma unroll
        for (int i = 0; i < kBoxColumns / 16; ++i) {
          wgmma::FromShared<Element>(sums, step > 0 || box > 0 || i > 0, in + 2 * i,
                                     weights + 2 * i);
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0) ring.ReleasePrevious();
      // The warpgroups write on alternate steps, so that one is always free to issue wgmmas.
      if (step % 2 == warpgroup) writer.Advance(cluster_tile);
    }
    WaitProducts<0>(sums);
    ring.ReleasePrevious();
    if (arguments.HasInputNorm()) norm.Divide(arguments, sums);
    writer.Hold(sums, cluster_tile);
  });
  writer.Flush();
}

template <typename Element, int Outputs>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    WideProduct(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte wide_memory[];
  constexpr bool kReallocatesRegisters = Outputs > 128;
  AdmitSuccessor();
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  if (threadIdx.x < arguments.stages) {
    auto& barriers = *reinterpret_cast<Barriers*>(wide_memory);
    barriers.loaded[threadIdx.x].init(2);
    barriers.consumed[threadIdx.x].init(arguments.ClusterSize() * arguments.tiling.rows / kMmaRows);
    cutlass::arch::fence_barrier_init();
  }
  if (warp == 1 && Lane() < 2) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(
        Lane() == 0 ? &arguments.weight : &arguments.in));
  }
  __cluster_barrier_arrive();
  __cluster_barrier_wait();

  const Schedule<Outputs> schedule(arguments, wide_memory);
  if (warp < 4) {
    if constexpr (kReallocatesRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0 && cute::elect_one_sync()) ProduceWeights(arguments, schedule);
    if (warp == 1 && cute::elect_one_sync()) ProduceInputs(arguments, schedule);
    __syncwarp();
    AwaitResults();
  } else {
    if constexpr (kReallocatesRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
    AwaitResults();
    Consume<Element>(arguments, schedule, warp / 4 - 1);
  }
  // A block must not exit while its partner may still arrive at its barriers.
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
}

template <typename Element, int Outputs>
cudaError_t LaunchTiles(const Arguments& arguments, int clusters, Queue queue) {
  const auto kernel = WideProduct<Element, Outputs>;
  const cudaError_t error = SetSharedLimit(kernel, kSharedBytes);
  if (error != cudaSuccess) return error;
  const int warpgroups = 1 + arguments.tiling.rows / kWarpgroupRows;
  const size_t shared_bytes =
      kBarrierBytes + arguments.stages * arguments.stage_bytes + arguments.ResidualBytes();
  return LaunchKernel(kernel,
                      {.grid = dim3(clusters * arguments.ClusterSize()),
                       .block = dim3(warpgroups * kWarpgroupThreads),
                       .shared_bytes = shared_bytes,
                       .stream = queue.stream,
                       .overlaps = queue.overlaps,
                       .cluster = static_cast<unsigned>(arguments.ClusterSize())},
                      arguments);
}

template <DType Type>
cudaError_t Launch(const Arguments& arguments, int clusters, Queue queue) {
  using Element = std::conditional_t<Type == DType::kFp16, __half, __nv_bfloat16>;
  switch (arguments.tiling.outputs) {
    case 32:
      return LaunchTiles<Element, 32>(arguments, clusters, queue);
    case 64:
      return LaunchTiles<Element, 64>(arguments, clusters, queue);
    case 128:
      return LaunchTiles<Element, 128>(arguments, clusters, queue);
    case 192:
      return LaunchTiles<Element, 192>(arguments, clusters, queue);
    case 256:
      return LaunchTiles<Element, 256>(arguments, clusters, queue);
    default:
      return cudaErrorInvalidValue;
  }
}

}  // namespace rondo::cuda::wide
