// What the warpgroups of a block share: their task, and a ring of stages that each hold one chunk.
// kernel.cuh has the legend.
#pragma once

#include <algorithm>
#include <cuda/atomic>
#include <type_traits>

#include "cutlass/arch/barrier.h"
#include "kernels/cuda/chunk/launch.h"
#include "kernels/cuda/chunk/tile.cuh"

namespace rondo::cuda::chunk {

static_assert(kChunkTokens == kTile && kBandRows == kTile && kMaxKeyDim == 2 * kTile);

inline constexpr int kSlabs = kMaxKeyDim / kBlock;

// Those that hold more than padding.
template <typename T>
__device__ __forceinline__ int SlabsOf(const OperatorSpec& spec) {
  return (T::KeyDim(spec) + kBlock - 1) / kBlock;
}

__device__ __forceinline__ float2 UnpackInput(const OperatorSpec& spec, uint32_t pair) {
  return spec.dtype == DType::kFp16 ? UnpackFp16(pair) : Unpack(pair);
}

// A 16-token block of one of the 64 x 128 matrices. `slab` counts 16 channels.
__device__ __forceinline__ Fragment LoadSlab(Panel (&panels)[2], int block, int slab) {
  return LoadBlock(panels[slab / kBlocks], block, slab % kBlocks, Fresh(Lane()));
}

template <typename PairAt>
__device__ __forceinline__ Fragment MakeFragment(PairAt pair_at) {
  return {Pack(pair_at(0)), Pack(pair_at(1)), Pack(pair_at(2)), Pack(pair_at(3))};
}

__device__ __forceinline__ void StoreSlab(const Fragment& fragment, Panel (&panels)[2], int slab) {
  StoreBlock(fragment, panels[slab / kBlocks], Warp(), slab % kBlocks, Fresh(Lane()));
}

// As a sum of two bf16 matrices.
__device__ __forceinline__ void StoreTwoTerms(const Accumulator& tile, Panel (&terms)[2]) {
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    const float2* pairs = &tile.pairs[4 * b];
    const Fragment high = MakeFragment([&](int p) { return pairs[p]; });
    const Fragment low = MakeFragment([&](int p) { return pairs[p] - Unpack(high.pairs[p]); });
    StoreBlock(high, terms[0], Warp(), b);
    StoreBlock(low, terms[1], Warp(), b);
  }
}

struct Nothing {};

template <bool Present, typename Type>
using Optional = std::conditional_t<Present, Type, Nothing>;

// One value head's vectors for a chunk. Tokens past the end have g = 0 and beta = 0.
struct alignas(16) HeadVectors {
  float log_decay[kTile];  // G in base 2, with one decay a head.
  float beta[kTile];
  // What the state's warpgroups must still apply to the columns of their products.
  float query_scale[kTile];  // Of S Q^T.
  float key_scale[kTile];    // Of S K^T.

  float update_scale[kTile];  // Of U^T, before it meets K; with one decay a head.
};

// Rows are padded so that neither phase of the inversion has bank conflicts.
using InverseScratch = float[kTile][kTile + 4];

union Inverse {
  InverseScratch scratch;
  Panel terms[2];  // T, as a sum of two bf16 matrices.
};

// See trapezoid.cuh.
struct alignas(16) TrapezoidVectors {
  float step[kTile];
  float own_weight[kTile];  // Of a token's product in its own output. `beta` is for later ones.
  float own_score[kTile];   // q . k in fp32, in the single-input form.
  float angles[kTile];      // After the chunk.
  // Of the token before the chunk, in tf32, as the scan shares them among its threads. The padding
  // avoids bank conflicts.
  uint32_t last_keys[kMaxMimoRank][kMaxKeyDim + 8];
  uint32_t last_values[kMaxMimoRank][kBandRows + 8];
  float last_weight;
};

// All that the scan of a chunk needs but its values.
template <typename T>
struct Prepared {
  // With a decay for each channel, preparation folds the decays into queries, keys and gates.
  static constexpr bool kHasQueries = T::kOutputs || T::kChannelDecay;
  Optional<kHasQueries, Panel[2]> queries;
  Panel keys[2];
  Optional<kHasQueries, Panel[T::kHeads]> scores;  // P, or P T if `keys_repeat`.
  Optional<T::kDelta, Inverse> inverse;
  Optional<T::kChannelDecay, Panel[2]> gates;
  // What rounding took from the decayed keys. When keys repeat, the delta rule's updates cancel,
  // and those errors would not.
  Optional<T::kDelta && T::kChannelDecay, Panel[2]> key_remainders;

  HeadVectors heads[T::kHeads];
  float chunk_decay[T::kChannelDecay ? kMaxKeyDim : T::kHeads];  // exp(G_C).
  bool keys_repeat;  // With the delta rule: see repeats.cuh.

  Optional<T::kTrapezoid, TrapezoidVectors> trapezoid;

  // The keys as they read the incoming state. With a decay for each channel, `gates` holds them.
  __device__ auto& reading_keys() {
    if constexpr (T::kChannelDecay) {
      return gates;
    } else {
      return keys;
    }
  }
};

// erase.cuh has the legend.
template <typename T>
  requires(T::kErases)
struct Prepared<T> {
  Panel queries[1];     // r, then R exp(G).
  Panel keys[1];        // k, then E exp(-G).
  Panel gates[1];       // w, then -A exp(G').
  Panel rates[1];       // a, then T^T (B exp -G), or in a steep chunk B.
  Panel value_weights;  // The second term of B exp(-G), then N.
  union {
    Panel gate_terms[2];     // First the log-decays, as a sum of two bf16 matrices.
    InverseScratch scratch;  // Then this, where a steep chunk keeps its decays.
    Panel inverse[2];        // Then T, as two terms.
    struct {
      Panel error_scores;  // (R ~ B^T) T.
      Panel value_scores;  // R ~ E^T.
    } matrices;
  };
  float chunk_decay[kTile];  // exp(G_C).
  float shares[kTile];       // c.
  bool steep;
};

// A prepared chunk in the workspace. With one decay a head, preparation leaves the queries and keys
// as they are, so the scan reads those from the records.
template <typename T>
struct alignas(128) Handover {
  static constexpr int kSkipped = T::kChannelDecay ? 0 : (T::kOutputs ? 2 : 1) * sizeof(Panel[2]);

  static __device__ std::byte* PartOf(Prepared<T>& prepared) {
    return reinterpret_cast<std::byte*>(&prepared) + kSkipped;
  }

  __device__ auto flag() { return ::cuda::atomic_ref<int, ::cuda::thread_scope_device>(ready); }

  std::byte bytes[sizeof(Prepared<T>) - kSkipped];
  int ready;
};

template <typename T>
struct Stage : Prepared<T> {
  Panel values[T::kBands];  // Then the outputs.
  float* checkpoint;        // Where the block's rows of state also go after this chunk, or null.

  // A stage goes round these three, in this order.
  cutlass::arch::ClusterTransactionBarrier loaded;
  cutlass::arch::ClusterBarrier prepared;
  cutlass::arch::ClusterBarrier consumed;
};

// What preparation finds before it scales anything. Only the delta rule has the last three.
struct Products {
  Accumulator scores;       // Q K^T.
  Accumulator overlaps;     // K K^T.
  RowValues query_squares;  // A thread's share of each row's sum of squares.
  RowValues key_squares;
};

struct ChannelScratch {
  float block_decay[kBlocks][kMaxKeyDim];
  float block_log_decay[kBlocks][kMaxKeyDim];
  float biases[kMaxKeyDim];  // dt_bias, in base 2.
};

struct EraseScratch {
  float k_k[kTile];
  float k_a[kTile];
  float log_decay[kBlocks + 1][kTile];  // G before each warp's tokens, and then G_C.
};

struct TurnScratch {
  float half_turns[kBlocks][kTile];  // By how much each warp's tokens advance each angle.
};

// A block's share of a launch.
struct Task {
  // The block's rows of state. With no `initial`, they start from zero, or from the identity.
  const float* initial;
  float* final;  // Or null, if it is not wanted.
  int first_token;
  int tokens;  // Each counts T::kRank times, as it has that many rows in a chunk.
  int head;    // The first value head.
  int key_head;
  int first_row;  // Among the value_heads * value_dim rows of the state.
  // Where the block starts in a summary's M, whose rows see no values. Otherwise negative.
  int transition_row = -1;
  // In a Window: the block's first chunk in the workspace, and how far apart its chunks are.
  void* handovers;
  int chunk_stride;
};

// The row of the batch at which one of the block's chunks starts.
template <typename T>
__device__ __forceinline__ int RowOf(const Task& task, int chunk) {
  return task.first_token + chunk * (T::kScans ? 1 : task.chunk_stride) * (kTile / T::kRank);
}

template <typename T>
__device__ __forceinline__ Handover<T>& HandoverOf(const Task& task, int chunk) {
  return static_cast<Handover<T>*>(task.handovers)[chunk * task.chunk_stride];
}

// Only blocks of two bands come in several waves.
template <typename T>
inline constexpr bool kPrefetches = T::kBands == 2 && T::kOutputs;

template <typename T>
struct Shared {
  using Scratch = std::conditional_t<
      T::kErases, EraseScratch,
      std::conditional_t<T::kTrapezoid, TurnScratch, Optional<T::kChannelDecay, ChannelScratch>>>;

  // As many as fit, up to one for each warp of the loading warpgroup.
  static constexpr int kStages =
      std::min<int>(4, (226 * 1024 - T::kPreparers * sizeof(Scratch)) / sizeof(Stage<T>));
  static_assert(kStages >= 2);

  Stage<T> stages[kStages];
  Scratch scratch[T::kPreparers];
  cutlass::arch::ClusterBarrier turn;  // Keeps two preparers out of step.
  Task task;                           // Here, it takes none of the scarce registers.
  Task successor;                      // That of the block one wave later, if kPrefetches.

  __device__ Stage<T>& StageOf(int chunk) { return stages[static_cast<unsigned>(chunk) % kStages]; }
  static __device__ int ParityOf(int chunk) { return static_cast<unsigned>(chunk) / kStages % 2; }
};

}  // namespace rondo::cuda::chunk
