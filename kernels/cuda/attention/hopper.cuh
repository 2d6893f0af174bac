// Prefill attention in 16 bits on Hopper, for heads of 64, 128 and 256 channels. It has the design
// of FlashAttention-3, on paged keys and values.
//
// Work. A block has a tile of queries, 64 rows for each consumer warpgroup. It walks the keys in
// order, in tiles that start at multiples of their size. Two warps of a producer warpgroup keep one
// pipeline of keys and one of values filled by TMA. A consumer issues the scores of tile j together
// with the values of tile j - 1, and takes the softmax of the first while the second runs.
// Consumers take turns to issue, so that one's softmax also runs under the others' products.
//
// Precision. Weights are rounded to the dtype for their product with the values. All sums are fp32.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/barrier.h"
#include "cutlass/arch/reg_reconfig.h"
#include "kernels/cuda/attention/query_tile.cuh"
#include "kernels/cuda/attention/wgmma.cuh"

namespace rondo::cuda::attention {

template <typename ElementType, int Dim>
struct Traits {
  using Element = ElementType;
  static constexpr int kDim = Dim;
  static constexpr int kKeys = Dim == 256 ? 64 : 128;                  // In a tile.
  static constexpr int kStages = Dim == 256 ? 2 : Dim == 128 ? 3 : 4;  // In each pipeline.
  static constexpr int kConsumers = HopperWarpgroups(Dim);
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 24 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 240 : 160;
  // The channels of the queries that a consumer has registers to spare for.
  static constexpr int kHeldChannels = Dim == 256 ? 64 : Dim == 128 ? 128 : 0;
  static_assert(kKeys % kPageTokens == 0 && kKeyAlignment % kKeys == 0);

  using Queries = SwizzledTile<Element, kWarpgroupRows, Dim>;
  using Tile = SwizzledTile<Element, kKeys, Dim>;
};

// The full and empty barriers of a circular queue of buffers. A step counts the tiles that have
// passed through it.
template <int Stages>
class Pipeline {
 public:
  static __device__ unsigned Stage(unsigned step) { return step % Stages; }

  __device__ void Initialize(int consumer_warps) {
    for (int stage = 0; stage < Stages; ++stage) {
      filled_[stage].init(1);
      emptied_[stage].init(consumer_warps);
    }
  }

  // For the producer: waits for a step's buffer, and returns the barrier that its copies complete.
  __device__ uint64_t* Acquire(unsigned step, int bytes) {
    emptied_[Stage(step)].wait(Parity(step) ^ 1);
    __syncwarp();
    if (Lane() == 0) filled_[Stage(step)].arrive_and_expect_tx(bytes);
    __syncwarp();
    return reinterpret_cast<uint64_t*>(&filled_[Stage(step)]);
  }

  // For consumers.
  __device__ void Await(unsigned step) { filled_[Stage(step)].wait(Parity(step)); }
  __device__ void Release(unsigned step) {
    if (Lane() == 0) emptied_[Stage(step)].arrive();
  }

 private:
  static __device__ unsigned Parity(unsigned step) { return step / Stages % 2; }

  cutlass::arch::ClusterTransactionBarrier filled_[Stages];
  cutlass::arch::ClusterBarrier emptied_[Stages];
};

template <typename T>
struct HopperShared {
  T::Queries queries[T::kConsumers];
  T::Tile keys[T::kStages];
  T::Tile values[T::kStages];
  Pipeline<T::kStages> key_pipeline;
  Pipeline<T::kStages> value_pipeline;
};

// Makes the consumer warpgroups take turns to issue their products. Named barrier 1 + c is where
// consumer c waits.
class PingPong {
 public:
  __device__ PingPong(int consumer, int consumers)
      : own_(1 + consumer), next_(1 + (consumer + 1) % consumers) {}

  // The last consumer gives the first its first turn, and in return passes once less at the end.
  __device__ bool IsLast() const { return next_ == 1; }

  __device__ void Take() const {
    if (own_ == next_) return;
    asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(2 * kWarpgroupThreads) : "memory");
  }

  __device__ void Pass() const {
    if (own_ == next_) return;
    asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(2 * kWarpgroupThreads) : "memory");
  }

 private:
  int own_;
  int next_;
};

// A warp's loop over the keys or the values. Each lane copies one box of each tile: a panel of
// one page.
//
// A product cannot leave out a row of values, so each must be finite even where its weight is zero.
// LaunchAppend has cleared the rest of the run's last page. A box that lies wholly past the last
// key may have no page, and repeats the tile's first.
template <typename T>
__device__ __forceinline__ void Produce(const Arguments& arguments, const CUtensorMap& pool,
                                        const QueryTile& tile, Half half, typename T::Tile* buffers,
                                        Pipeline<T::kStages>& pipeline) {
  using Element = T::Element;
  constexpr int kPanels = T::Tile::kPanels;
  static_assert(T::kKeys / kPageTokens * kPanels <= 32);
  const int panel = Lane() % kPanels;
  const int row = Lane() / kPanels * kPageTokens;

  unsigned step = 0;
  for (int key = tile.key_begin / T::kKeys * T::kKeys; key < tile.key_end;
       key += T::kKeys, ++step) {
    const int coordinate =
        arguments.PoolOffset<Element>(tile.run.first.pages, half, tile.key_head,
                                      key + row < tile.key_end ? key + row : key) /
        kSwizzleBytes;
    uint64_t* filled = pipeline.Acquire(step, sizeof(typename T::Tile));
    if (row < T::kKeys) {
      cute::SM90_TMA_LOAD_3D::copy(
          &pool, filled, static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
          buffers[pipeline.Stage(step)].panels[panel][row], panel * kPanelChannels, 0, coordinate);
    }
  }
}

template <typename T>
__device__ __forceinline__ void Consume(const Arguments& arguments, const QueryTile& tile,
                                        int consumer, int consumers, HopperShared<T>& shared) {
  using Element = T::Element;
  const AttentionSpec& spec = arguments.layer.spec;
  auto& [all_queries, keys, values, key_pipeline, value_pipeline] = shared;
  typename T::Queries& queries = all_queries[consumer];
  struct {
    __device__ Element* At(int row, int channel) { return queries.At(first_row + row, channel); }
    T::Queries& queries;
    int first_row;
  } buffer = {queries, static_cast<int>(threadIdx.x % kWarpgroupThreads / 32 * kMmaRows)};
  const int first_row = consumer * kWarpgroupRows + buffer.first_row;
  const WarpRows<Element, T::kDim> rows(arguments, tile, first_row);
  const int positions[2] = {tile.Position(first_row + LaneRow(0)),
                            tile.Position(first_row + LaneRow(1))};
  const auto sync_warpgroup = [&] {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + T::kConsumers + consumer), "n"(kWarpgroupThreads)
                 : "memory");
  };

  rows.Copy(arguments.layer.query, buffer);
  WaitCopies<0>();
  cutlass::arch::fence_view_async_shared();
  sync_warpgroup();
  Operand<T::kHeldChannels> held;
#pragma unroll
  for (int channel = 0; channel < T::kHeldChannels; channel += 16) {
    LoadMatrices(&held.pairs[channel / 4], buffer.At(Lane() % 16, channel + Lane() / 16 * 8));
  }

  Softmax softmax(spec.scale);
  Accumulator<T::kDim> out;
  Accumulator<T::kKeys> scores;
  const int first_key = tile.key_begin / T::kKeys * T::kKeys;
  const unsigned steps = CeilDiv(tile.key_end - first_key, T::kKeys);
  const auto weigh = [&](unsigned step) {
    key_pipeline.Release(step);
    const int key = first_key + step * T::kKeys;
    if (tile.NeedsMask(key, T::kKeys)) Mask(scores, key, positions, spec.window);
    softmax.Weigh(scores);
    wgmma::Pin(scores);
  };

  const PingPong ping_pong(consumer, consumers);
  // Measured: three consumers are 4% faster this way, and two are up to 23% slower.
  const bool passes_early = T::kConsumers == 3 && consumers == 3;
  if (ping_pong.IsLast()) ping_pong.Pass();
  key_pipeline.Await(0);
  IssueScores(scores, held, queries, keys[0]);
  WaitProducts<0>(scores);
  weigh(0);
  Operand<T::kKeys> weights = Round<Element>(scores);
  if (steps > 1) key_pipeline.Await(1);

  for (unsigned step = 1; step < steps; ++step) {
    ping_pong.Take();
    IssueScores(scores, held, queries, keys[key_pipeline.Stage(step)]);
    if (passes_early) ping_pong.Pass();
    value_pipeline.Await(step - 1);
    IssueValues(out, weights, values[value_pipeline.Stage(step - 1)]);
    if (!passes_early) ping_pong.Pass();
    WaitProducts<1>(scores);
    weigh(step);
    // ptxas would wait for the values before the exponentials, but it cannot move that wait above
    // this one.
    key_pipeline.Await(min(step + 1, steps - 1) + softmax.LateZero());
    WaitProducts<0>(out);
    value_pipeline.Release(step - 1);
    weights = Round<Element>(scores);
    softmax.Rescale(out);
  }

  value_pipeline.Await(steps - 1);
  ping_pong.Take();
  IssueValues(out, weights, values[value_pipeline.Stage(steps - 1)]);
  if (!ping_pong.IsLast()) ping_pong.Pass();
  sync_warpgroup();
  rows.CopyGates(buffer);
  WaitProducts<0>(out);
  rows.Finish(out, softmax, buffer);
}

template <typename T>
__global__ void __launch_bounds__(T::kThreads, 1)
    HopperPrefill(const __grid_constant__ CUtensorMap pool,
                  const __grid_constant__ PrefillArguments arguments) {
  extern __shared__ __align__(1024) std::byte hopper_memory[];
  auto& shared = *reinterpret_cast<HopperShared<T>*>(hopper_memory);
  const QueryTile tile(arguments);
  if (tile.is_padding()) return AwaitPredecessor();
  const int consumers = CeilDiv(tile.rows, kWarpgroupRows);
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&pool));
    shared.key_pipeline.Initialize(consumers * kWarpgroupThreads / 32);
    shared.value_pipeline.Initialize(consumers * kWarpgroupThreads / 32);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  AwaitPredecessor();

  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  const int consumer = warp / 4 - 1;
  if (consumer < 0) {
    cutlass::arch::warpgroup_reg_dealloc<T::kProducerRegisters>();
    if (warp == 0) Produce<T>(arguments, pool, tile, Half::kKeys, shared.keys, shared.key_pipeline);
    if (warp == 1)
      Produce<T>(arguments, pool, tile, Half::kValues, shared.values, shared.value_pipeline);
  } else {
    cutlass::arch::warpgroup_reg_alloc<T::kConsumerRegisters>();
    if (consumer < consumers) Consume<T>(arguments, tile, consumer, consumers, shared);
  }
}

template <typename T>
cudaError_t LaunchHopperOf(const PrefillArguments& arguments, Queue queue) {
  static_assert(sizeof(HopperShared<T>) <= kHopperSharedBytes);
  CUtensorMap pool;
  const cudaError_t error = MapPool(arguments, pool);
  if (error != cudaSuccess) return error;
  return LaunchWithShared(HopperPrefill<T>, arguments.tiles * arguments.layer.spec.key_heads,
                          T::kThreads, sizeof(HopperShared<T>), queue, pool, arguments);
}

template <DType Type>
cudaError_t LaunchHopperPrefill(const PrefillArguments& arguments, Queue queue) {
  using Element = std::conditional_t<Type == DType::kFp16, __half, __nv_bfloat16>;
  return WithDim(arguments,
                 [&]<int Dim> { return LaunchHopperOf<Traits<Element, Dim>>(arguments, queue); });
}

}  // namespace rondo::cuda::attention
