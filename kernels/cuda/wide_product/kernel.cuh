// The wide product's kernel.
//
// Work. Clusters stay resident and take patches in turn. In a block, one warp feeds the weights
// into a ring of stages by TMA, starting before the kernel ahead has ended, and another feeds the
// inputs. One or two warpgroups multiply 64 rows each. A warpgroup rounds a finished tile into
// spare registers and starts the next at once. It gates and writes the finished one a piece at a
// time, while the tensor cores work.
//
// Precision. fp32 sums, 16 inputs at a time, from the first input to the last.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/barrier.h"
#include "cutlass/arch/reg_reconfig.h"
#include "kernels/cuda/mma/trade.cuh"
#include "kernels/cuda/mma/warpgroup.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/cuda/wide_product/arguments.h"
#include "kernels/round_up.h"

namespace rondo::cuda::wide {

struct Barriers {
  cutlass::arch::ClusterTransactionBarrier loaded[kMaxStages];
  cutlass::arch::ClusterBarrier consumed[kMaxStages];  // By the whole cluster.
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

// A block's view of the launch: its tiles, and its place in the ring.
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

  // The current stage has its boxes of weights, and then those of inputs.
  __device__ std::byte* Weights(int box) const {
    const int stage_bytes = kBoxes * (Outputs + arguments_.tiling.rows) * kBoxRowBytes;
    return memory_ + kBarrierBytes + stage_ * stage_bytes + box * Outputs * kBoxRowBytes;
  }
  __device__ std::byte* Inputs(int box) const {
    return Weights(kBoxes) + box * arguments_.tiling.rows * kBoxRowBytes;
  }

  // For the two feeding threads: waits for the stage, and returns what their copies complete.
  __device__ uint64_t* Acquire(int box_rows) const {
    barriers().consumed[stage_].wait(phase_ ^ 1);
    barriers().loaded[stage_].arrive_and_expect_tx(kBoxes * box_rows * kBoxRowBytes);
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

// Copies a box to the same place in each of one or two blocks.
__device__ __forceinline__ void CopyBox(const CUtensorMap& map, int column, int row, std::byte* to,
                                        uint64_t* barrier, int sharers,
                                        cute::TMA::CacheHintSm90 hint) {
  const auto policy = static_cast<uint64_t>(hint);
  if (sharers == 1) {
    cute::SM90_TMA_LOAD_2D::copy(&map, barrier, policy, to, column, row);
  } else {
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, barrier, 0b11, policy, to, column, row);
  }
}

// Two blocks above each other load half of their weights each.
template <int Outputs>
__device__ __forceinline__ void FeedWeights(const Arguments& arguments, Schedule<Outputs> ring) {
  using enum cute::TMA::CacheHintSm90;
  const int sharers = arguments.tiling.cluster_rows;
  const int lower_half = arguments.gated ? arguments.product.out_columns.count : Outputs / 2;
  // Weights that are read once should not push the activations out of the L2 cache.
  const auto hint = arguments.patch_rows == 1 ? EVICT_FIRST : EVICT_NORMAL;
  const int copies = arguments.WeightCopies();
  ring.ForEachPatch([&](int patch) {
    const int first = ring.CornerOf(patch).y;
    for (int step = 0; step < ring.steps(); ++step, ring.Advance()) {
      uint64_t* barrier = ring.Acquire(Outputs);
#pragma unroll 1
      for (int half = ring.rank_down(); half < copies; half += sharers) {
#pragma unroll
        for (int box = 0; box < ring.kBoxes; ++box) {
          CopyBox(arguments.weight, (step * ring.kBoxes + box) * kBoxColumns,
                  first + half * lower_half, ring.Weights(box) + half * Outputs / 2 * kBoxRowBytes,
                  barrier, sharers, hint);
        }
      }
    }
  });
}

// Two blocks beside each other load half of their inputs each.
template <int Outputs>
__device__ __forceinline__ void FeedInputs(const Arguments& arguments, Schedule<Outputs> ring) {
  const WideTiling& tiling = arguments.tiling;
  const int own = tiling.rows / tiling.cluster_outputs * ring.rank_across();
  ring.ForEachPatch([&](int patch) {
    const int first = ring.CornerOf(patch).x + own;
    AwaitResults();
    for (int step = 0; step < ring.steps(); ++step, ring.Advance()) {
      uint64_t* barrier = ring.Acquire(tiling.rows);
#pragma unroll
      for (int box = 0; box < ring.kBoxes; ++box) {
        CopyBox(arguments.in, (step * ring.kBoxes + box) * kBoxColumns, first,
                ring.Inputs(box) + own * kBoxRowBytes, barrier, tiling.cluster_outputs,
                cute::TMA::CacheHintSm90::EVICT_NORMAL);
      }
    }
  });
}

// A warpgroup's finished tile, on its way out.
template <typename Element, int Outputs>
class Results {
 public:
  __device__ Results(const Arguments& arguments, const Schedule<Outputs>& schedule)
      : arguments_(arguments), schedule_(schedule) {}

  __device__ __forceinline__ void Take(Accumulator<Outputs>& sums, int patch) {
    Flush();
    if (arguments_.product.bias != nullptr) AddBias(sums, schedule_.CornerOf(patch).y);
    held_ = Round<Element>(sums);
    patch_ = patch;
    written_ = 0;
  }

  __device__ __forceinline__ void Flush() {
#pragma unroll 1
    while (is_pending()) WritePiece();
  }

  __device__ bool is_pending() const { return written_ < arguments_.TileColumns(); }

  __device__ __forceinline__ void WritePiece() {
    if (written_ == 0) corner_ = schedule_.CornerOf(patch_);
    Piece piece = NextPiece<0>();
    if constexpr (Outputs % (2 * kPieceColumns) == 0) {
      if (arguments_.gated) Gate(NextPiece<kPairs / 2>(), piece);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int warp = (threadIdx.x - kWarpgroupThreads) / 32;
      const int row = corner_.x + warp * kMmaRows + LaneRow(half);
      const uint32_t* pairs = piece.pairs + half;
      uint4 words = {pairs[0], pairs[2], pairs[4], pairs[6]};
      Trade(words.x, words.y, 1);
      Trade(words.z, words.w, 1);
      if (arguments_.residual != nullptr) {
        const int column = corner_.y + written_ + Lane() % 2 * 8 + Lane() / 2 % 2 * 4;
        AddToResidual(words.x, words.y, row, column);
        AddToResidual(words.z, words.w, row, column + 16);
      } else {
        Trade(words.x, words.z, 2);
        Trade(words.y, words.w, 2);
        Store(words, row, corner_.y + written_ + Lane() % 4 * 8);
      }
    }
    written_ += kPieceColumns;
  }

 private:
  using Piece = Operand<kPieceColumns>;
  static constexpr int kPairs = Outputs / 4;
  static constexpr int kPiecePairs = kPieceColumns / 4;

  static __device__ Strip<2> Widen(uint32_t pair) {
    if constexpr (std::is_same_v<Element, __half>) {
      const float2 x = __half22float2(__builtin_bit_cast(__half2_raw, pair));
      return {x.x, x.y};
    } else {
      return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
    }
  }

  __device__ bool Exists(int row, int column) const {
    return row < arguments_.product.in.count && column < arguments_.product.out_columns.count;
  }

  __device__ __forceinline__ void Store(uint4 eight, int row, int column) const {
    const Product& product = arguments_.product;
    Element* out = reinterpret_cast<Element*>(product.out.data) + product.out_columns.first;
    if (Exists(row, column))
      *reinterpret_cast<uint4*>(out + row * product.out.stride + column) = eight;
  }

  // The L2 cache does the adding, so the warp need not wait for a load. Nothing else adds there.
  __device__ __forceinline__ void AddToResidual(uint32_t first, uint32_t second, int row,
                                                int column) const {
    const float scale = arguments_.addend_scale;
    const Strip<2> a = Widen(first);
    const Strip<2> b = Widen(second);
    float* to = arguments_.residual + int64_t{row} * arguments_.product.out_columns.count + column;
    if (!Exists(row, column)) return;
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(a[0] * scale),
                 "f"(a[1] * scale), "f"(b[0] * scale), "f"(b[1] * scale));
  }

  // Of those from a pair on. Registers cannot be indexed at run time, so each in turn
  // is kept or passed over, in a form that the compiler cannot turn back into an index.
  template <int First>
  __device__ __forceinline__ Piece NextPiece() const {
    Piece piece;
#pragma unroll
    for (int p = 0; p < kPairs - First; ++p) {
      uint32_t& pair = piece.pairs[p % kPiecePairs];
      if (p < kPiecePairs) {
        pair = held_.pairs[First + p];
      } else {
        asm("slct.b32.s32 %0, %1, %0, %2;"
            : "+r"(pair)
            : "r"(held_.pairs[First + p]), "r"(written_ - p / kPiecePairs * kPieceColumns));
      }
    }
    return piece;
  }

  // Replaces the gates with the results.
  static __device__ __forceinline__ void Gate(const Piece& values, Piece& gates) {
#pragma unroll
    for (int p = 0; p < kPiecePairs; ++p) {
      const Strip<2> gate = Activate(Activation::kSilu, Widen(gates.pairs[p]));
      const Strip<2> value = Widen(values.pairs[p]);
      gates.pairs[p] = PackPair<Element>(value[0] * gate[0], value[1] * gate[1]);
    }
  }

  __device__ __forceinline__ void AddBias(Accumulator<Outputs>& sums, int first) const {
    const int count = arguments_.product.out_columns.count;
    const int last = (arguments_.gated ? 2 * count : count) - 2;
    const int lower_half = arguments_.gated ? count : Outputs / 2;
    const auto* bias = reinterpret_cast<const uint32_t*>(arguments_.product.bias);
#pragma unroll
    for (int i = 0; i < sums.kValues; i += 4) {
      constexpr int kHalf = Accumulator<Outputs>::kValues / 2;
      const int output = first + i / kHalf * lower_half + ColumnOf(i % kHalf);
      const Strip<2> pair = Widen(bias[min(output, last) / 2]);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums.values[i + j] += pair[j % 2];
    }
  }

  const Arguments& arguments_;
  const Schedule<Outputs>& schedule_;
  Operand<Outputs> held_ = {};
  int patch_ = 0;
  int2 corner_ = {};
  int written_ = Outputs;  // Of the tile's results.
};

template <typename Element, int Outputs>
__device__ __forceinline__ void Multiply(const Arguments& arguments, Schedule<Outputs> ring,
                                         int warpgroup) {
  Results<Element, Outputs> results(arguments, ring);
  Accumulator<Outputs> sums;
  ring.ForEachPatch([&](int patch) {
#pragma unroll 1
    for (int step = 0; step < ring.steps(); ++step, ring.Advance()) {
      ring.Await();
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
      // The warpgroups take turns at this, so that one is always free to issue products.
      if (results.is_pending() && step % 2 == warpgroup) results.WritePiece();
    }
    WaitProducts<0>(sums);
    ring.ReleasePrevious();
    results.Take(sums, patch);
  });
  results.Flush();
}

template <typename Element, int Outputs>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    WideProduct(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte wide_memory[];
  constexpr bool kTradesRegisters = Outputs > 128;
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
    if constexpr (kTradesRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0 && cute::elect_one_sync()) FeedWeights(arguments, schedule);
    if (warp == 1 && cute::elect_one_sync()) FeedInputs(arguments, schedule);
    __syncwarp();
    AwaitResults();
  } else {
    if constexpr (kTradesRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
    AwaitResults();
    Multiply<Element>(arguments, schedule, warp / 4 - 1);
  }
  // The others may still signal this block's barriers.
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
}

template <typename Element, int Outputs>
cudaError_t LaunchTiles(const Arguments& arguments, int clusters, Queue queue) {
  const auto kernel = WideProduct<Element, Outputs>;
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (error != cudaSuccess) return error;
  const int warpgroups = 1 + arguments.tiling.rows / kWarpgroupRows;
  const size_t shared_bytes = kBarrierBytes + arguments.stages * StageBytes(arguments.tiling);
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
