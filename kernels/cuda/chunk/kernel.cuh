// The chunk scan, which is the chunkwise-parallel prefill of the linear attention families on
// Hopper. One kernel takes raw inputs to outputs and the final state.
//
// Legend, for one chunk of 64 tokens. Q, K: 64 x key_dim. V, U, O: 64 x value_dim. S: the state,
// value_dim x key_dim. G: the running sum of log-decays from the chunk's start; G_C: its last
// value. With ~ for a product under the decay exp(G_i - G_j) that keeps only j <= i,
//
//   P = Q ~ K^T
//   T = (I + diag(beta) (K ~ K^T below the diagonal))^-1 diag(beta)
//   U = T (V - (K exp G) S^T)          or diag(beta) V without the delta rule
//   O = (Q exp G) S^T + P U
//   S = S exp(G_C) + U^T (K exp(G_C - G))
//
// rwkv7.cuh and trapezoid.cuh say how `rwkv7` and `mamba3` differ. repeats.cuh says what changes in
// a chunk whose keys repeat.
//
// Work. A block takes one or two bands of 64 rows of S through a whole segment. Its warpgroups are
// specialised, and form a pipeline over a ring of stages (stage.cuh): one loads and stores
// (load.cuh), one or two find P and T (prepare.cuh), and one for each band computes U, O and S
// (scan.cuh). One more may apply a gated norm (gate.cuh). Rows of S are independent, so the number
// of bands in a block changes no bit.
//
// Precision. Products take bf16 and accumulate in fp32; S itself is never rounded, only its copy as
// an operand. T and the decayed keys of `kda` are sums of two terms. Except in `rwkv7`, no exponent
// is ever positive.
#pragma once

#include <algorithm>
#include <optional>

#include "cutlass/arch/reg_reconfig.h"
#include "kernels/cuda/chunk/gate.cuh"
#include "kernels/cuda/chunk/launch.h"
#include "kernels/cuda/chunk/load.cuh"
#include "kernels/cuda/chunk/prepare.cuh"
#include "kernels/cuda/chunk/scan.cuh"
#include "kernels/cuda/chunk/task.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/round_up.h"

namespace rondo::cuda::chunk {

template <typename T>
inline constexpr int kThreads = (1 + T::kPreparers + T::kBands + T::kGates) * kWarpgroupThreads;

// Registers for each thread, by its warpgroup's role.
struct Registers {
  int load;
  int prepare;
  int scan;
  int gate = 0;
};

template <typename T>
constexpr Registers RegistersOf() {
  if (T::kGates) return {.load = 40, .prepare = 128, .scan = 216, .gate = 128};
  if (T::kFewRegisters) return {.load = 32, .prepare = 64, .scan = 160};
  if (T::kPreparers == 2 && T::kErases) return {.load = 24, .prepare = 160, .scan = 168};
  if (T::kPreparers == 2 && T::kFamily == Family::kGdn)
    return {.load = 32, .prepare = 136, .scan = 208};
  if (T::kPreparers == 2) return {.load = 32, .prepare = 144, .scan = 192};
  if (T::kBands == 2 && !T::kOutputs) return {.load = 40, .prepare = 136, .scan = 168};
  if (T::kBands == 1) return {.load = 56, .prepare = 216, .scan = 232};
  if (T::kChannelDecay) return {.load = 24, .prepare = 136, .scan = 176};
  if (T::kDelta) return {.load = 32, .prepare = 128, .scan = 176};
  return {.load = 40, .prepare = 104, .scan = 184};
}

// Changes the warpgroup's registers for each thread from an equal share to `Count` (setmaxnreg).
template <typename T, int Count>
__device__ __forceinline__ void SetRegisters() {
  constexpr int kShare = 65536 / kThreads<T> / 8 * 8;
  constexpr Registers kAll = RegistersOf<T>();
  static_assert(kAll.load + T::kPreparers * kAll.prepare + T::kBands * kAll.scan + kAll.gate <=
                kShare * kThreads<T> / kWarpgroupThreads);
  if constexpr (Count < kShare) {
    cutlass::arch::warpgroup_reg_dealloc<Count>();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Count>();
  }
}

// Whether the launch runs concurrently with the previous one. See ChunkScan.
template <typename T>
constexpr bool IsSecondLaunch(const Arguments& arguments) {
  return !T::kPrepares || (T::kFamily == Family::kSsd && arguments.first_band > 0);
}

template <typename T>
__global__ void __launch_bounds__(kThreads<T>, 1)
    ChunkScan(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  Shared<T>& shared = *reinterpret_cast<Shared<T>*>(memory);
  const Batch& batch = arguments.batch;
  // Two kinds of launch run concurrently with the launch before them: kScanOnly with kPrepareOnly,
  // and the single heads of LaunchPairsOfHeads with its pairs. The second launch cannot call
  // AwaitResults at its start, as that would wait for the first to end. So the first waits for the
  // earlier kernels on behalf of both, and only then lets the second start. The second waits at its
  // end instead, so that later kernels see the results of both.
  constexpr bool kIsFirst = !T::kScans || T::kHeads > 1;
  const bool is_second = IsSecondLaunch<T>(arguments);
  if (!kIsFirst) AdmitSuccessor();

  if (threadIdx.x < Shared<T>::kStages) {
    StageSync& sync = shared.syncs[threadIdx.x];
    sync.loaded.init(32);
    sync.prepared.init(kWarpgroupThreads + (T::kLoadersNormalize ? 32 : 0));
    sync.consumed.init(T::kScans ? T::kBands * kWarpgroupThreads : 1);
    if constexpr (T::kGates) shared.gated[threadIdx.x].init(kWarpgroupThreads);
    FenceAsync();
  }
  if (threadIdx.x == 2 * kWarpgroupThreads) PrefetchMaps<T>(arguments.maps);
  if (threadIdx.x == kWarpgroupThreads) {
    shared.task = FindTask<T>(arguments, blockIdx.x);
    shared.stagger.init(kWarpgroupThreads);
    if (T::kBands == 1 && T::kScans && shared.task.initial != nullptr) {
      PrefetchBand<T>(batch.op, shared.task.initial);
    }
    PrefetchParameters<T>(batch.op, shared.task.head);
  }
  if (kPrefetchesNextWave<T> && threadIdx.x == 3 * kWarpgroupThreads) {
    const unsigned next_wave = blockIdx.x + batch.gpu.multiprocessors;
    shared.next_wave = next_wave < gridDim.x ? FindTask<T>(arguments, next_wave) : Task{};
  }
  const Task& task = shared.task;
  __syncthreads();
  if (!is_second) AwaitResults();
  if constexpr (!T::kScans) ClearHandovers<T>(task);
  if (kIsFirst) AdmitSuccessor();

  const int role = __shfl_sync(~0U, threadIdx.x / kWarpgroupThreads, 0);
  if (role == 0) {
    SetRegisters<T, RegistersOf<T>().load>();
    Load(arguments, task, shared);
  } else if (role <= T::kPreparers) {
    SetRegisters<T, RegistersOf<T>().prepare>();
    Prepare(batch.op, task, T::kPreparers == 1 ? 0 : role - 1, shared);
  } else if (T::kGates && role > T::kPreparers + T::kBands) {
    if constexpr (T::kGates) {
      SetRegisters<T, RegistersOf<T>().gate>();
      GateOutputs(arguments, task, shared);
    }
  } else {
    SetRegisters<T, RegistersOf<T>().scan>();
    if constexpr (T::kScans) {
      // Where preparation is long, its first tiles should not have to queue behind the state.
      if (T::kSlowToPrepare && task.tokens > 0) shared.syncs[0].loaded.wait(0);
      Scanner<T>(batch, task, T::kBands == 1 ? 0 : role - 1 - T::kPreparers).Run(shared);
    } else {
      SendHandovers(task, shared);
    }
  }
  if (is_second) AwaitResults();
}

template <typename T>
cudaError_t Launch(const Arguments& arguments, int64_t bands, cudaStream_t stream) {
  constexpr int kBytes = sizeof(Shared<T>);
  static_assert(kBytes <= kHopperSharedBytes);
  const cudaError_t error = SetSharedLimit(ChunkScan<T>, kBytes);
  if (error != cudaSuccess) return error;
  return LaunchKernel(ChunkScan<T>,
                      {.grid = dim3(bands / T::kBands),
                       .block = kThreads<T>,
                       .shared_bytes = kBytes,
                       .stream = stream,
                       .overlaps = arguments.batch.overlaps || IsSecondLaunch<T>(arguments)},
                      arguments);
}

// If it needs a matrix inverse, a chunk takes longer to prepare than to scan, but chunks can be
// prepared in any order. So when the bands leave enough multiprocessors idle, those do the
// preparing. Returns nothing if that would not pay.
template <typename L>
std::optional<cudaError_t> LaunchPreparingAhead(Arguments arguments, cudaStream_t stream) {
  using Preparing = Traits<L, Pass::kPrepareOnly, 1>;
  using Scanning = Traits<L, Pass::kScanOnly, 1>;
  static_assert(sizeof(Handover<Preparing>) == sizeof(Handover<Scanning>));
  constexpr int kFewestChunks = L::kFamily == Family::kKda ? 3 : 6;
  const Batch& batch = arguments.batch;
  const int64_t heads = int64_t{batch.num_segments} * batch.op.spec.value_heads;
  const int64_t bands = batch.num_segments * batch.op.slot.rows / kBandRows;
  const int chunks = CeilDiv(batch.longest_segment, kTile);
  const int preparers = std::min<int64_t>((batch.gpu.multiprocessors - bands) / heads, chunks);
  if (preparers < 2 || chunks < kFewestChunks || batch.workspace == kNoSlot) return std::nullopt;

  const int room = kWorkspaceBytes / sizeof(Handover<Scanning>) / heads;
  ChunkRange& range = arguments.range;
  range = {.chunks = std::min(room, chunks), .preparers = preparers};
  cudaError_t error = cudaSuccess;
  for (; error == cudaSuccess && range.first_chunk < chunks; range.first_chunk += range.chunks) {
    error = Launch<Preparing>(arguments, heads * preparers, stream);
    if (error == cudaSuccess) error = Launch<Scanning>(arguments, bands, stream);
  }
  return error;
}

// Launches `ssd` heads that have one band each. A block with a pair of them is a little quicker
// than two blocks, but only if the GPU is full. So the last wave has single heads if it has room
// for them.
template <typename L>
cudaError_t LaunchPairsOfHeads(Arguments arguments, int64_t heads, cudaStream_t stream) {
  const int wave = arguments.batch.gpu.multiprocessors;
  const int64_t last = heads % (2 * wave);
  const int64_t singles = last <= wave ? last : 0;
  cudaError_t error = cudaSuccess;
  if (singles < heads)
    error = Launch<Traits<L, Pass::kScan, 2, 2>>(arguments, heads - singles, stream);
  if (singles == 0 || error != cudaSuccess) return error;
  arguments.first_band = static_cast<int>(heads - singles);
  return Launch<Traits<L, Pass::kScan, 1>>(arguments, singles, stream);
}

// Launches blocks of one band or of two, whichever is quicker.
template <typename L, Pass Kind>
cudaError_t LaunchBands(const Arguments& arguments, int64_t bands, cudaStream_t stream) {
  const Batch& batch = arguments.batch;
  const OperatorSpec& spec = batch.op.spec;
  if constexpr (!L::kLowRank) {
    if (PairsBands(spec, batch.gpu, bands))
      return Launch<Traits<L, Kind, 2>>(arguments, bands, stream);
  }
  if constexpr (L::kFamily == Family::kSsd && Kind == Pass::kScan) {
    // A pair takes 1.7 times as long as one head, so the longest segment must not be most of the
    // work.
    const bool is_busy = int64_t{5} * batch.num_tokens * spec.value_heads >
                         int64_t{6} * batch.longest_segment * batch.gpu.multiprocessors;
    if (is_busy && spec.value_dim == kBandRows && spec.heads_per_key_head() % 2 == 0)
      return LaunchPairsOfHeads<L>(arguments, bands, stream);
  }
  return Launch<Traits<L, Kind, 1>>(arguments, bands, stream);
}

template <typename L>
cudaError_t LaunchLayer(const Arguments& arguments, Pass pass, cudaStream_t stream) {
  const Batch& batch = arguments.batch;
  const Split& split = arguments.split;
  const OperatorSpec& spec = batch.op.spec;
  if (pass == Pass::kSummary) {
    if constexpr (L::kLowRank) {
      return cudaErrorInvalidValue;
    } else {
      const int bands = (split.spans - 1) * spec.value_heads * SummaryRows(spec) / kBandRows;
      return LaunchBands<L, Pass::kSummary>(arguments, bands, stream);
    }
  }
  if constexpr (L::kDelta || L::kErases) {
    if (split.spans == 1) {
      if (const auto error = LaunchPreparingAhead<L>(arguments, stream)) return *error;
    }
  }
  const int64_t bands = batch.op.slot.rows / kBandRows * batch.num_segments * split.spans;
  if constexpr (L::kFamily == Family::kSsd && !L::kPadded) {
    // A block of two bands would have no registers left for a gating warpgroup.
    if (arguments.norm.weight != nullptr)
      return Launch<Traits<L, Pass::kGatedScan, 1>>(arguments, bands, stream);
  }
  return LaunchBands<L, Pass::kScan>(arguments, bands, stream);
}

template <Family F>
cudaError_t LaunchFamily(const Arguments& arguments, Pass pass, cudaStream_t stream) {
  const OperatorSpec& spec = arguments.batch.op.spec;
  if constexpr (IsTrapezoidal(F)) {
    if (spec.mimo_rank > 0)
      return LaunchLayer<Layer<F, true, kMaxMimoRank>>(arguments, pass, stream);
  }
  if constexpr (!HasLowRankUpdate(F)) {
    if (!PadsKeys(spec)) return LaunchLayer<Layer<F, false>>(arguments, pass, stream);
  }
  return LaunchLayer<Layer<F, true>>(arguments, pass, stream);
}

}  // namespace rondo::cuda::chunk
