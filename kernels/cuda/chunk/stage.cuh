// A block's shared memory: its task, and a ring of pipeline stages that each hold one chunk.
// kernel.cuh has the legend.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cutlass/arch/barrier.h"
#include "kernels/cuda/chunk/launch.h"
#include "kernels/cuda/chunk/tile.cuh"

namespace rondo::cuda::chunk {

static_assert(kChunkTokens == kTile && kBandRows == kTile && kMaxKeyDim == 2 * kTile);

// A slab is 16 channels of the queries, keys or gates.
inline constexpr int kSlabs = kMaxKeyDim / kBlock;

// The slabs that hold more than padding.
template <typename T>
__device__ __forceinline__ int SlabsOf(const OperatorSpec& spec) {
  return (T::KeyDim(spec) + kBlock - 1) / kBlock;
}

__device__ __forceinline__ float2 UnpackInput(const OperatorSpec& spec, uint32_t pair) {
  return spec.dtype == DType::kFp16 ? UnpackFp16(pair) : Unpack(pair);
}

// One slab of one block of 16 tokens.
__device__ __forceinline__ Fragment LoadSlab(Panel (&panels)[2], int block, int slab) {
  return LoadBlock(panels[slab / kBlocks], block, slab % kBlocks, NoHoist(Lane()));
}

template <typename PairAt>
__device__ __forceinline__ Fragment MakeFragment(PairAt pair_at) {
  return {Pack(pair_at(0)), Pack(pair_at(1)), Pack(pair_at(2)), Pack(pair_at(3))};
}

__device__ __forceinline__ void StoreSlab(const Fragment& fragment, Panel (&panels)[2], int slab) {
  StoreBlock(fragment, panels[slab / kBlocks], Warp(), slab % kBlocks, NoHoist(Lane()));
}

struct Nothing {};

template <bool Present, typename Type>
using Optional = std::conditional_t<Present, Type, Nothing>;

// One value head's vectors for a chunk. Tokens past the end have g = 0 and beta = 0.
struct alignas(16) HeadVectors {
  float log_decay[kTile];  // G in base 2, if the head has a single decay.
  float beta[kTile];       // For `ssd`: the step size, times q_scale.
  // The decays and norms that the scan applies to the columns of its products.
  float query_scale[kTile];   // Scales S Q^T.
  float key_scale[kTile];     // Scales S K^T.
  float update_scale[kTile];  // Scales U^T in U^T K. As SplitScales, without the delta rule.
};

// A 64 x 64 matrix in squares of 8 x 8.
using InverseScratch = float[kTile / 8][kTile / 8][8][8];

union Inverse {
  InverseScratch scratch;
  Panel terms[2];  // T, as a sum of two bf16 matrices.
};

// See trapezoid.cuh.
struct alignas(16) TrapezoidVectors {
  float step[kTile];
  float own_weight[kTile];  // A token's weight in its own output. In later ones it is `beta`.
  float own_score[kTile];   // q . k in fp32, in the single-input form.
  float angles[kTile];      // After the chunk.
  // The token before the chunk, in tf32. The scan's threads exchange it here. The padding avoids
  // bank conflicts.
  uint32_t last_keys[kMaxMimoRank][kMaxKeyDim + 8];
  uint32_t last_values[kMaxMimoRank][kBandRows + 8];
  float last_weight;  // The weight that this token gains from the chunk's first.
};

// Everything that the scan needs for a chunk, except V.
template <typename T>
struct Prepared {
  // With a decay for each channel, preparation folds the decays into queries, keys and gates.
  static constexpr bool kHasQueries = T::kOutputs || T::kChannelDecay;
  Optional<kHasQueries, Panel[2]> queries;
  Panel keys[2];
  Optional<kHasQueries, Panel[T::kHeads]> scores;  // P, or P T if `keys_repeat`.
  [[no_unique_address]] Optional<T::kDelta, Inverse> inverse;
  Optional<T::kChannelDecay, Panel[2]> gates;
  // The rounding errors of the decayed keys. When keys repeat, the delta rule's updates cancel, and
  // those errors would not.
  Optional<T::kDelta && T::kChannelDecay, Panel[2]> key_remainders;

  HeadVectors heads[T::kHeads];
  float chunk_decay[T::kChannelDecay ? kMaxKeyDim : T::kHeads];  // exp(G_C).
  // For `gdn`: q_scale / |q|.
  alignas(16) Optional<T::kDelta && !T::kChannelDecay, float[kTile]> query_norms;
  bool keys_repeat;  // With the delta rule: see repeats.cuh.

  Optional<T::kTrapezoid, TrapezoidVectors> trapezoid;

  // The keys of S K^T. With a decay for each channel, preparation leaves them in `gates`.
  __device__ auto& reading_keys() {
    if constexpr (T::kChannelDecay) {
      return gates;
    } else {
      return keys;
    }
  }
};

// The same for `rwkv7`, whose legend is in rwkv7.cuh. Preparation overwrites each input with what
// the scan needs.
template <typename T>
  requires(T::kErases)
struct Prepared<T> {
  Panel queries[1];     // r, then R exp(G).
  Panel keys[1];        // k, then E exp(-G).
  Panel gates[1];       // w, then -A exp(G').
  Panel rates[1];       // a, then T^T (B exp -G), or in a steep chunk B.
  Panel value_weights;  // The second term of B exp(-G), then N.
  union {
    Panel gate_terms[2];         // First the log-decays, as a sum of two bf16 matrices.
    float decays[kTile][kTile];  // Then these, in a steep chunk. Otherwise:
    InverseScratch scratch;
    Panel inverse[2];  // Then T, as two terms.
    struct {
      Panel residual_scores;  // (R ~ B^T) T.
      Panel value_scores;     // R ~ E^T.
    } matrices;
  };
  float chunk_decay[kTile];  // exp(G_C).
  float shares[kTile];       // c.
  bool steep;                // Too much decay for the matrices above: the scan goes token by token.
};

template <typename T>
struct Stage : Prepared<T> {
  Panel values[T::kBands];  // V, which the scan overwrites with the outputs.
};

// A stage's mbarriers, in the order in which they complete for each chunk. They lie outside Stage,
// because there the panels' alignment would pad them to a KiB, and `gdn` and `gla` would have room
// for one stage fewer.
struct StageSync {
  cutlass::arch::ClusterTransactionBarrier loaded;
  cutlass::arch::ClusterBarrier prepared;
  cutlass::arch::ClusterBarrier consumed;
  float* checkpoint;  // Where the block's rows of state also go after this chunk, or null.
};

struct ChannelScratch {
  float block_decay[kBlocks][kMaxKeyDim];
  float block_log_decay[kBlocks][kMaxKeyDim];
  float biases[kMaxKeyDim];  // dt_bias, in base 2.
};

struct Rwkv7Scratch {
  float k_k[kTile];
  float k_a[kTile];
  float log_decay[kBlocks + 1][kTile];  // G before each warp's tokens, and then G_C.
};

struct RotaryScratch {
  float half_turns[kBlocks][kTile];  // By how much each warp's tokens advance each angle.
};

// A block's part of a launch.
struct Task {
  // The block's rows of state. With no `initial`, they start from zero, or from the identity.
  const float* initial;
  float* final;  // Or null, if it is not wanted.
  int first_token;
  int tokens;  // Each counts T::kRank times, as it has that many rows in a chunk.
  int head;    // The first value head.
  int key_head;
  int first_row;  // Among the value_heads * value_dim rows of the state.
  // The block's first row within a summary's M (see SummaryRows), or negative if its rows are not
  // in M.
  int transition_row = -1;
  // Only for kPrepareOnly and kScanOnly: the Handover of the block's first chunk, and how many
  // chunks apart the block's chunks are.
  void* handovers;
  int chunk_stride;
};

// Whether a chunk's tiles can be used as they arrive: they are bf16, and the segment fills them.
__device__ __forceinline__ bool ArrivesClean(DType dtype, int tokens_left) {
  return dtype == DType::kBf16 && tokens_left >= kTile;
}

// The row of the batch at which one of the block's chunks starts.
template <typename T>
__device__ __forceinline__ int RowOf(const Task& task, int chunk) {
  return task.first_token + chunk * (T::kScans ? 1 : task.chunk_stride) * (kTile / T::kRank);
}

// Whether a block prefetches for the next wave of blocks. Launches with one band in each block
// mostly have a single wave.
template <typename T>
inline constexpr bool kPrefetchesNextWave = T::kBands == 2 && T::kOutputs;

template <typename T>
struct Shared {
  using Scratch = std::conditional_t<
      T::kErases, Rwkv7Scratch,
      std::conditional_t<T::kTrapezoid, RotaryScratch, Optional<T::kChannelDecay, ChannelScratch>>>;

  // There are as many stages as fit, up to one for each warp of the loading warpgroup.
  static constexpr int kBytesBesideStages = T::kPreparers * sizeof(Scratch) + 512;
  static constexpr int kStages =
      std::min<int>(4, (kHopperSharedBytes - kBytesBesideStages) / sizeof(Stage<T>));
  static_assert(kStages >= 2);

  Stage<T> stages[kStages];
  Scratch scratch[T::kPreparers];
  StageSync syncs[kStages];
  cutlass::arch::ClusterBarrier stagger;  // Keeps two preparers half a chunk apart.
  Task task;                              // In shared memory to save registers.
  Task next_wave;  // The task of the block that will probably follow this one.
  // With a ScanNorm, each stage's last mbarrier: its outputs have been read. See gate.cuh.
  [[no_unique_address]] Optional<T::kGates, cutlass::arch::ClusterBarrier[kStages]> gated;

  __device__ Stage<T>& StageOf(int chunk) { return stages[static_cast<unsigned>(chunk) % kStages]; }
  __device__ StageSync& SyncOf(int chunk) { return syncs[static_cast<unsigned>(chunk) % kStages]; }
  __device__ auto& GatedOf(int chunk) { return gated[static_cast<unsigned>(chunk) % kStages]; }
  static __device__ int ParityOf(int chunk) { return static_cast<unsigned>(chunk) / kStages % 2; }
};

}  // namespace rondo::cuda::chunk
