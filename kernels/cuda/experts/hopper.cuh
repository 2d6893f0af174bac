// The experts' grouped GEMM on Hopper, for 16-bit activations. For each position of each tile
// (arguments.h),
//
//   out[position] = epilogue(weights[the tile's expert] · in[the position's row])
//
// Work. Weights are the M side of the MMA and a tile's tokens the N side, so a tile with few tokens
// wastes little. A task is a tile and a few bands (panels.h), which the consumer warpgroups share.
// Blocks are persistent, and take tasks round-robin. Their last warps are producers, which fill a
// ring of stages: panels by TMA, and the tokens' inputs by cp.async, which gathers them from their
// rows. A consumer dequantises weights in registers while the tensor cores multiply the ones
// before.
//
// Decode, whose time is that of reading the weights, has small blocks with narrow tiles and mma.
// Prefill has large blocks with wide tiles and wgmma.
//
// Precision. Each sum is fp32, and runs through its columns in order, 16 at a time. mma and wgmma
// round such a step alike, so a sum has the same bits in a tile of any size.
#pragma once

#include "cute/arch/cluster_sm90.hpp"
#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/barrier.h"
#include "cutlass/arch/reg_reconfig.h"
#include "kernels/cuda/experts/fragments.cuh"
#include "kernels/cuda/experts/wgmma.cuh"
#include "kernels/cuda/mma/pipeline_state.cuh"

namespace rondo::cuda::experts {

template <typename ElementType, Encoding EncodingValue, int TileSize>
struct HopperShape {
  using Element = ElementType;
  static constexpr Encoding kEncoding = EncodingValue;
  using Codes = Slab<Element, kEncoding>;
  static constexpr int kTile = TileSize;
  static constexpr bool kWide = kTile == kWideTile;
  static constexpr int kColumns = PanelColumns(kEncoding);

  static constexpr int kBands = kWide ? 4 : 1;  // Of a task.
  static constexpr int kWarpgroups = kWide ? 2 : 1;
  static constexpr int kProducerThreads = 32 * kBands;
  static constexpr int kThreads = kWarpgroups * kBandThreads + kProducerThreads;
  static constexpr int kBlocksPerSm = kWide ? 1 : 4;

  static constexpr int kMostScaleBytes = (kEncoding == Encoding::kInt4  ? Codes::kPerPanel
                                          : kEncoding == Encoding::kFp8 ? 1
                                                                        : 0) *
                                         kBandPairs * sizeof(uint2);
  struct Stage {
    SwizzledTile<Element, kTile, kColumns> inputs;
    std::byte panels[kBands][Codes::kCodeBytes + kMostScaleBytes];
  };
  // A multiprocessor has 228 KiB, of which the driver and the barriers take 2 for each block.
  static constexpr int kStages = (228 / kBlocksPerSm - 2) * 1024 / sizeof(Stage);
  struct Shared {
    Stage ring[kStages];
    cutlass::arch::ClusterTransactionBarrier loaded[kStages];
    // Every thread that reads a stage arrives, as compute-sanitizer's racecheck requires.
    cutlass::arch::ClusterBarrier consumed[kStages];
  };
};

template <typename S>
constexpr int TasksPerTile(const PanelLayout& layout) {
  return CeilDiv(layout.bands(), S::kBands);
}

// Fills the ring, on the block's last warps. They compete with the consumers for issue slots, so
// whatever does not change from step to step is computed once for each task.
template <typename S>
class Producer {
 public:
  __device__ Producer(const ProductArguments& arguments, typename S::Shared& shared)
      : arguments_(arguments), layout_(arguments.weights.layout), shared_(shared) {}

  __device__ __forceinline__ void Run() {
    const int per_tile = TasksPerTile<S>(layout_);
    const int steps = layout_.steps();
    if (arguments_.tokens != nullptr) AwaitPredecessor();
    Tile tile = LoadTile(arguments_, blockIdx.x / per_tile);

    // The down projection loads its first weights while the up projection still runs.
    int early = tile.count > 0 ? min(S::kStages, steps) : 0;
    FindWeights(tile, blockIdx.x % per_tile);
#pragma unroll 1
    for (int step = 0; step < early; ++step) LoadWeights(step, step);
    AwaitPredecessor();

    PipelineState state;
    for (int task = blockIdx.x; tile.count > 0; early = 0) {
      task += gridDim.x;
      const Tile next = LoadTile(arguments_, task / per_tile);
      FindInputs(tile);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, state.Advance(S::kStages)) {
        shared_.consumed[state.stage].wait(state.phase ^ 1);
        if (step >= early) LoadWeights(step, state.stage);
        LoadInputs(tile, step, state.stage);
      }
      tile = next;
      FindWeights(tile, task % per_tile);
    }
    // A thread may not end before its copies have.
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr int kPieces = S::kColumns / kPieceChannels;  // Of a token and step.
  static constexpr int kTokensAtOnce = S::kProducerThreads / kPieces;
  static constexpr int kCopies = S::kTile / kTokensAtOnce;  // Of a thread.

  // Each warp has a band. A task that reaches past the last band multiplies that one again, and
  // stores nothing of it.
  __device__ __forceinline__ void FindWeights(const Tile& tile, int part) {
    static_assert(S::kProducerThreads == 32 * S::kBands);
    const int band = min(part * S::kBands + thread_ / 32, layout_.bands() - 1);
    weights_ = arguments_.weights.data +
               int64_t{tile.expert * layout_.bands() + band} * (layout_.steps() * panel_bytes_);
  }

  __device__ __forceinline__ void LoadWeights(int step, int stage) const {
    if (cute::elect_one_sync() == 0) return;
    shared_.loaded[stage].arrive_and_expect_tx(panel_bytes_);
    // Narrow tiles read most weights once, and should not push states out of the L2 cache.
    CopyBulk(shared_.ring[stage].panels[thread_ / 32], weights_ + step * panel_bytes_, panel_bytes_,
             &shared_.loaded[stage], S::kWide ? Reads::kOften : Reads::kOnce);
  }

  __device__ __forceinline__ void FindInputs(const Tile& tile) {
    const int first = tile.first + thread_ / kPieces;
    tokens_ = tile.count - thread_ / kPieces;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      rows_[i] = InputRow(arguments_, first + min(i * kTokensAtOnce, tokens_ - 1)) *
                 (arguments_.in_row_bytes / 16);
    }
  }

  // The rows past the tile's tokens stay as they were: they reach only sums that are not stored.
  __device__ __forceinline__ void LoadInputs(const Tile& tile, int step, int stage) const {
    const int channel = thread_ % kPieces * kPieceChannels;
    const int offset = (step * S::kColumns + channel) * 2;
    const std::byte* in = arguments_.in + tile.expert * arguments_.in_head_bytes;
    const auto for_each_copy = [&](auto copy) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        // Rows that are 8 apart have the same swizzle.
        const uint32_t to = SharedAddress(shared_.ring[stage].inputs.At(
                                i * kTokensAtOnce % 8 + thread_ / kPieces, channel)) +
                            i * kTokensAtOnce / 8 * 8 * kSwizzleBytes;
        copy(i * kTokensAtOnce < tokens_, to, rows_[i]);
      }
    };
    // Only the last step can reach past the inputs, and such a copy takes twice the instructions.
    if ((step + 1) * S::kColumns <= layout_.inputs) {
      for_each_copy([&](bool wanted, uint32_t to, int row) {
        CopyWholePieceIf(wanted, to, in + offset, row);
      });
    } else {
      const InputPiece piece(offset, layout_.inputs * 2);
      for_each_copy([&](bool wanted, uint32_t to, int row) {
        piece.CopyIf(wanted, to, in, row, sizeof(uint4));
      });
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(
        reinterpret_cast<const uint64_t*>(&shared_.loaded[stage]));
  }

  const ProductArguments& arguments_;
  const PanelLayout& layout_;
  typename S::Shared& shared_;
  const int thread_ = threadIdx.x % S::kProducerThreads;
  const int panel_bytes_ = layout_.panel_bytes();
  const std::byte* weights_;
  int tokens_;         // Of the tile, from the thread's first on.
  int rows_[kCopies];  // Where each of its tokens' inputs start, in pieces of 16 bytes.
};

// Calls run<Tokens>() with the least of Least, Least + Step and so on that holds `count`.
template <int Least, int Step, int Most, typename Run>
__device__ __forceinline__ void WithTokens(int count, Run run) {
  if constexpr (Least < Most) {
    if (count <= Most - Step) return WithTokens<Least, Step, Most - Step>(count, run);
  }
  run.template operator()<Most>();
}

// A narrower wgmma would save nothing, because dequantising its weights would take longer than it.
inline constexpr int kMinWideTokens = 32;

// The two row pairs of a wide task that a thread multiplies. They are neighbours, so that one store
// takes both results. Some threads take the second pair first, to avoid bank conflicts.
template <typename S>
struct OwnPairs {
  // The thread of panels.h whose weights go to the i-th sums.
  __device__ int Thread(int i) const {
    return (first % kBandPairs + (i ^ swapped)) * 4 + threadIdx.x % 4;
  }

  const int first = threadIdx.x / 4 * 2;
  const int swapped = threadIdx.x * 2 * sizeof(typename S::Codes::Vector) / 128 % 2;
};

// StoreSums for a thread's two neighbouring row pairs.
template <typename S>
__device__ __forceinline__ void StoreWideSums(const ProductArguments& arguments, const Tile& tile,
                                              int part, const Accumulator<S::kTile> (&sums)[2]) {
  using Element = typename S::Element;
  const PanelLayout& layout = arguments.weights.layout;
  const OwnPairs<S> pairs;
  const int output = (part * S::kBands * kBandPairs + pairs.first) * (layout.gated ? 1 : 2);
  const int first_token = threadIdx.x % 4 * 2;
  const int count = output < layout.outputs ? tile.count - first_token : 0;
  std::byte* to = arguments.out + tile.expert * arguments.out_head_bytes +
                  int64_t{tile.first + first_token} * arguments.out_row_bytes +
                  output * sizeof(Element);
  const auto for_each_token = [&](auto store) {
#pragma unroll
    for (int i = 0; i < S::kTile / 4; ++i) {
      const int token = i / 2 * 8 + i % 2;
      if (token % 16 == 0 && token >= tile.count) return;
      const float* a = sums[0].values + i / 2 * 4 + i % 2;
      const float* b = sums[1].values + i / 2 * 4 + i % 2;
      store(token < count, to, float2{a[0], a[2]}, float2{b[0], b[2]});
      to += (i % 2 == 0 ? 1 : 7) * arguments.out_row_bytes;
      asm volatile("" : "+l"(to));  // Or the compiler keeps every row's offset in registers.
    }
  };
  if (arguments.epilogue == Epilogue::kSwiGlu) {
    const uint32_t order = pairs.swapped ? 0x1032 : 0x3210;
    for_each_token([=](bool wanted, std::byte* to, float2 a, float2 b) {
      StoreWordIf(wanted, to,
                  __byte_perm(PackPair<Element>(SwiGlu(a.x, a.y), SwiGlu(b.x, b.y)), 0, order));
    });
    return;
  }
  const auto store = [=](bool wanted, std::byte* to, float2 a, float2 b) {
    const uint32_t x = PackPair<Element>(a.x, a.y);
    const uint32_t y = PackPair<Element>(b.x, b.y);
    StoreWordsIf(wanted, to, pairs.swapped ? y : x, pairs.swapped ? x : y);
  };
  if (arguments.epilogue == Epilogue::kNone) return for_each_token(store);
  for_each_token([=](bool wanted, std::byte* to, float2 a, float2 b) {
    store(wanted, to, {ReluSquared(a.x), ReluSquared(a.y)}, {ReluSquared(b.x), ReluSquared(b.y)});
  });
}

// By a warpgroup: one stage, for the first Tokens of a wide tile. `threads` are those of OwnPairs.
template <typename S, int Tokens>
__device__ __forceinline__ void MultiplyWideStage(const PanelLayout& layout,
                                                  const typename S::Stage& stage,
                                                  const int (&threads)[2],
                                                  Accumulator<S::kTile> (&sums)[2]) {
  using Element = typename S::Element;
  using Codes = typename S::Codes;
  // Unquantised weights are loaded straight into an operand's registers, which the wgmmas of the
  // slab before last may still be reading. So only quantised ones are loaded a slab ahead.
  constexpr bool kLoadsAhead = S::kEncoding != Encoding::kFloat;
  const std::byte* panel = stage.panels[OwnPairs<S>().first / kBandPairs];
  SlabWidener<Element, S::kEncoding> wideners[2];
  Codes codes[2];
#pragma unroll
  for (int slab = 0; slab < Codes::kPerPanel; ++slab) {
    Operand<kSlabColumns> weights[2];
    if (slab > 1) cute::warpgroup_wait<1>();
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      if (slab == 0 || !kLoadsAhead) codes[pair] = Codes::Load(panel, slab, threads[pair]);
      wideners[pair].ReadScales(layout, panel, slab, threads[pair]);
#pragma unroll
      for (int i = 0; i < kSlabItems; ++i) {
        weights[pair].pairs[i] = wideners[pair].Item(codes[pair], i);
      }
      if (kLoadsAhead && slab + 1 < Codes::kPerPanel) {
        codes[pair] = Codes::Load(panel, slab + 1, threads[pair]);
      }
      wgmma::Pin(weights[pair]);
    }
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = i / 2 * 16;
      MultiplyFirstColumns<Element, Tokens>(sums[i % 2], &weights[i % 2].pairs[column / 4],
                                            stage.inputs.Describe(0, slab * kSlabColumns + column));
    }
    cute::warpgroup_commit_batch();
  }
  cute::warpgroup_wait<0>();
}

// By a warpgroup: its two bands of a task, for a tile of `count` tokens. It chooses the width at
// every stage: a loop for each width takes so many registers that ptxas would serialise the wgmmas.
template <typename S>
__device__ __forceinline__ void MultiplyWideBands(const PanelLayout& layout,
                                                  typename S::Shared& shared, int count,
                                                  PipelineState& state,
                                                  Accumulator<S::kTile> (&sums)[2]) {
  static_assert(S::kBands == 2 * S::kWarpgroups);
  const OwnPairs<S> pairs;
  // The shuffles keep the compiler from computing these again at every stage.
  const int threads[] = {__shfl_sync(~0U, pairs.Thread(0), Lane()),
                         __shfl_sync(~0U, pairs.Thread(1), Lane())};
  for (Accumulator<S::kTile>& of_pair : sums) wgmma::Pin(of_pair);
#pragma unroll 1
  for (int column = 0; column < layout.inputs; column += S::kColumns, state.Advance(S::kStages)) {
    WithTokens<kMinWideTokens, 16, S::kTile>(count, [&]<int Tokens>() {
      shared.loaded[state.stage].wait(state.phase);
      MultiplyWideStage<S, Tokens>(layout, shared.ring[state.stage], threads, sums);
    });
    shared.consumed[state.stage].arrive();
  }
  for (Accumulator<S::kTile>& of_pair : sums) wgmma::Pin(of_pair);
}

// Multiplies and stores one band, for the first Tokens of a narrow tile. It uses mma, which has
// less latency than wgmma.
template <typename S, int Tokens>
__device__ __forceinline__ void MultiplyNarrowBand(const ProductArguments& arguments,
                                                   typename S::Shared& shared, const Tile& tile,
                                                   int band, PipelineState& state) {
  const PanelLayout& layout = arguments.weights.layout;
  float sums[Tokens / 2] = {};
  for (int step = 0; step < layout.steps(); ++step, state.Advance(S::kStages)) {
    typename S::Stage& stage = shared.ring[state.stage];
    shared.loaded[state.stage].wait(state.phase);
    MultiplyPanel<typename S::Element, S::kEncoding, Tokens>(
        layout, stage.panels[0], Tokens,
        [&](int token, int column) { return stage.inputs.At(token, column); }, sums);
    shared.consumed[state.stage].arrive();
  }
  StoreSums<typename S::Element, Tokens>(arguments, tile, band, threadIdx.x, sums);
}

template <typename S>
__device__ __forceinline__ void MultiplyTasks(const ProductArguments& arguments,
                                              typename S::Shared& shared) {
  AwaitPredecessor();
  const int per_tile = TasksPerTile<S>(arguments.weights.layout);
  PipelineState state;
  Tile next = LoadTile(arguments, blockIdx.x / per_tile);
  for (int task = blockIdx.x; next.count > 0; task += gridDim.x) {
    const Tile tile = next;
    next = LoadTile(arguments, (task + gridDim.x) / per_tile);
    const int count = __shfl_sync(~0U, tile.count, 0);
    if constexpr (S::kWide) {
      Accumulator<S::kTile> sums[2];
      MultiplyWideBands<S>(arguments.weights.layout, shared, count, state, sums);
      StoreWideSums<S>(arguments, tile, task % per_tile, sums);
    } else {
      WithTokens<8, 8, S::kTile>(count, [&]<int Tokens>() {
        MultiplyNarrowBand<S, Tokens>(arguments, shared, tile, task % per_tile, state);
      });
    }
  }
}

template <typename S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksPerSm)
    HopperProduct(const __grid_constant__ ProductArguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  if (arguments.tokens == nullptr) AdmitSuccessor();
  if (threadIdx.x < S::kStages) {
    shared.loaded[threadIdx.x].init(S::kProducerThreads + S::kBands);
    shared.consumed[threadIdx.x].init(S::kWarpgroups * kBandThreads);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();

  if (__shfl_sync(~0U, threadIdx.x / kBandThreads, 0) == S::kWarpgroups) {
    if constexpr (S::kWide) cutlass::arch::warpgroup_reg_dealloc<72>();
    Producer<S>(arguments, shared).Run();
  } else {
    if constexpr (S::kWide) cutlass::arch::warpgroup_reg_alloc<216>();
    MultiplyTasks<S>(arguments, shared);
  }
}

template <typename S>
cudaError_t LaunchShaped(const ProductArguments& arguments, const Gpu& gpu, Queue queue) {
  const int tasks = arguments.most_tiles * TasksPerTile<S>(arguments.weights.layout);
  return LaunchWithShared(HopperProduct<S>, std::min(tasks, S::kBlocksPerSm * gpu.multiprocessors),
                          S::kThreads, sizeof(typename S::Shared), queue, arguments);
}

template <DType Type>
cudaError_t LaunchHopperProduct(const ProductArguments& arguments, const Gpu& gpu, Queue queue) {
  using Element = std::conditional_t<Type == DType::kFp16, __half, __nv_bfloat16>;
  return WithEncoding(arguments, [&]<Encoding Codes>() {
    return arguments.tile_size == kWideTile
               ? LaunchShaped<HopperShape<Element, Codes, kWideTile>>(arguments, gpu, queue)
               : LaunchShaped<HopperShape<Element, Codes, kNarrowTile>>(arguments, gpu, queue);
  });
}

}  // namespace rondo::cuda::experts
