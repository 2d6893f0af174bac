// The loading warpgroup. Each warp keeps one stage filled: it starts the copies of a chunk's tiles,
// and works out the gates that are one number a token.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/quick_gates.cuh"
#include "kernels/gates.h"

namespace rondo::cuda::chunk {

// A lane's two rows of a chunk.
struct GatePair {
  float2 log_decay;  // Running sums, in base 2.
  float2 beta;
  float2 share;  // Of `mamba3`: lambda. Its `beta` is the step size.
};

template <typename T>
__device__ __forceinline__ GatePair ComputeGates(const Batch& batch, const Task& task, int head,
                                                 int chunk) {
  const OperatorView& op = batch.op;
  const DType dtype = op.spec.dtype == DType::kFp16 ? DType::kFp16 : DType::kBf16;
  const int first = chunk * kTile + 2 * Fresh(Lane());
  uint32_t g[2] = {};
  uint32_t beta[2] = {};
  uint32_t rate[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token =
        RowOf<T>(task, chunk) + (min(first + i, task.tokens - 1) - chunk * kTile) / T::kRank;
    const std::byte* record = batch.input + token * op.record.input_bytes;
    if (!T::kChannelDecay) g[i] = LoadBits(dtype, record + op.record.gate, head);
    if (T::kDelta || T::kTrapezoid) beta[i] = LoadBits(dtype, record + op.record.beta, head);
    if (T::kTrapezoid) rate[i] = LoadBits(dtype, record + op.record.rate, head);
  }
  const GateParameters gate = LoadGateParameters(op, head, head);
  const auto beta_of = [&](int i) { return QuickBeta(op.spec, ToFloat(dtype, beta[i])); };
  const auto gates_of = [&](int i) -> HeadGates {
    if (first + i >= task.tokens) return {};
    const float raw = ToFloat(dtype, g[i]);
    HeadGates gates = {.log_decay = 0, .beta = 1};
    if (T::kDelta) gates.beta = beta_of(i);
    if (T::kChannelDecay) return gates;
    if (T::kTrapezoid) {
      gates.beta = StepSize(op.spec, gate.bias * kLog2E, raw);
      gates.log_decay = -(TokenRate(op.spec, ToFloat(dtype, rate[i])) * gates.beta) * kLog2E;
      if ((first + i) % T::kRank > 0) gates.log_decay = 0;
    } else if (!T::kDelta && op.spec.family == Family::kSsd) {
      gates.beta = StepSize(op.spec, gate.bias * kLog2E, raw);
      gates.log_decay = -gate.rate * kLog2E * gates.beta;
    } else {
      gates.log_decay = LogDecay2(op.spec.gate, op.spec, gate.rate, gate.bias * kLog2E, raw);
    }
    // fp32 has no decay below 2^-128 anyway. The limit keeps the running sum small enough that the
    // gates after a cliff still count in it.
    return {fmaxf(gates.log_decay, -128), gates.beta};
  };
  const HeadGates even = gates_of(0);
  const HeadGates odd = gates_of(1);

  float sum = even.log_decay + odd.log_decay;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(~0U, sum, distance);
    if (Lane() >= distance) sum += earlier;
  }
  return {{sum - odd.log_decay, sum},
          {even.beta, odd.beta},
          T::kTrapezoid ? float2{beta_of(0), beta_of(1)} : float2{}};
}

template <typename T>
__device__ __forceinline__ void PublishGates(const GatePair& gates, float q_scale, Stage<T>& stage,
                                             int head) {
  HeadVectors& vectors = stage.heads[head];
  const auto put = [](float* vector, float2 pair) {
    reinterpret_cast<float2*>(vector)[Lane()] = pair;
  };
  const float2 sums = gates.log_decay;
  const float2 decays = {Exp2(sums.x), Exp2(sums.y)};
  float2 beta = gates.beta;
  if constexpr (T::kTrapezoid) {
    const float2 own = gates.beta * gates.share;
    const float2 of_last = gates.beta * (float2{1, 1} - gates.share);
    constexpr int kLanes = (T::kRank + 1) / 2;  // To the token after the lane's last.
    const float shuffled = __shfl_down_sync(~0U, of_last.x, kLanes);
    const float next = Lane() + kLanes < 32 ? shuffled : 0;
    beta = own + float2{T::kRank == 1 ? of_last.y : next, next};
    put(stage.trapezoid.step, gates.beta);
    put(stage.trapezoid.own_weight, own);
    if (Lane() == 0) stage.trapezoid.last_weight = of_last.x;
  }
  put(vectors.beta, beta);
  put(vectors.query_scale, decays * q_scale);
  if (T::kDelta) put(vectors.key_scale, decays);
  if (T::kChannelDecay) return;

  const float total = __shfl_sync(~0U, sums.y, 31);
  const float2 remaining = {Exp2(total - sums.x), Exp2(total - sums.y)};
  put(vectors.log_decay, sums);
  put(vectors.update_scale, T::kDelta ? remaining : remaining * beta);
  if (Lane() == 31) stage.chunk_decay[head] = decays.y;
}

template <typename T>
__device__ __forceinline__ void PrefetchMaps(const Maps& maps) {
  const auto prefetch = [](const CUtensorMap& map) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&map));
  };
  prefetch(maps.records);
  if (!T::kPadded || !T::kReadsKeys) return;
  prefetch(maps.keys);
  if (T::kOutputs) prefetch(maps.queries);
  if (T::kChannelDecay) prefetch(maps.gates);
  if (T::kErases) prefetch(maps.rates);
}

// Calls visit(panel, bytes, map, coordinates...) for each of a chunk's tiles.
template <typename T, typename Visit>
__device__ __forceinline__ void ForEachTile(const Arguments& arguments, const Task& task, int chunk,
                                            Stage<T>& stage, Visit visit) {
  const Maps& maps = arguments.maps;
  const RecordLayout& record = arguments.batch.op.record;
  const auto of_record = [&](Panel& panel, int64_t offset, int element) {
    visit(panel, sizeof(Panel) / T::kRank, maps.records, static_cast<int>(offset) / 2 + element,
          RowOf<T>(task, chunk));
  };
  const auto of_head = [&](auto& panels, const CUtensorMap& map, int64_t offset, int head) {
#pragma unroll
    for (int i = 0; i < T::kKeyPanels; ++i) {
      if (T::kPadded) {
        visit(panels[i], sizeof(Panel), map, i * kTile, head, 0, RowOf<T>(task, chunk));
      } else {
        of_record(panels[i], offset, head * kMaxKeyDim + i * kTile);
      }
    }
  };
  if constexpr (T::kReadsKeys) {
    if constexpr (T::kOutputs) of_head(stage.queries, maps.queries, record.query, task.key_head);
    of_head(stage.keys, maps.keys, record.key, task.key_head);
    if constexpr (T::kChannelDecay) of_head(stage.gates, maps.gates, record.gate, task.head);
    if constexpr (T::kErases) of_head(stage.rates, maps.rates, record.beta, task.head);
    if constexpr (T::kTrapezoid) of_record(stage.scores[0], record.angle, 0);
  }
  if (T::kScans && (T::kOutputs || task.transition_row < 0)) {
#pragma unroll
    for (int i = 0; i < T::kBands; ++i)
      of_record(stage.values[i], record.value, task.first_row + i * kTile);
  }
}

template <typename T>
__device__ __forceinline__ void StartCopies(const Arguments& arguments, const Task& task, int chunk,
                                            Stage<T>& stage) {
  ForEachTile(arguments, task, chunk, stage,
              [&](Panel& panel, int bytes, const CUtensorMap& map, auto... place) {
                stage.loaded.expect_transaction(bytes);
                cute::SM90_TMA_LOAD::copy(
                    &map, reinterpret_cast<uint64_t*>(&stage.loaded),
                    static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL), &panel,
                    place...);
              });
  if constexpr (!T::kPrepares) {
    constexpr int kBytes = sizeof(Handover<T>::bytes);
    stage.loaded.expect_transaction(kBytes);
    cute::SM90_BULK_COPY_G2S::copy(HandoverOf<T>(task, chunk).bytes,
                                   reinterpret_cast<uint64_t*>(&stage.loaded),
                                   Handover<T>::PartOf(stage), kBytes);
  }
}

// Orders a thread's accesses to global memory with those of the copy engine.
__device__ __forceinline__ void FenceAsyncGlobal() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// By a whole block of kPrepareOnly, before it lets the scan start.
template <typename T>
__device__ __forceinline__ void ClearHandovers(const Task& task) {
  for (int chunk = threadIdx.x; chunk * kTile < task.tokens; chunk += blockDim.x) {
    HandoverOf<T>(task, chunk).flag().store(0, ::cuda::memory_order_relaxed);
  }
  __threadfence();
  __syncthreads();
}

// In kPrepareOnly this takes the place of the scan, with one thread for each stage.
template <typename T>
__device__ __forceinline__ void HandOver(const Task& task, Shared<T>& shared) {
  constexpr int kStages = Shared<T>::kStages;
  if (Warp() >= kStages || Lane() != 0) return;
  Stage<T>& stage = shared.stages[Warp()];
  for (int chunk = Warp(); chunk * kTile < task.tokens; chunk += kStages) {
    Handover<T>& handover = HandoverOf<T>(task, chunk);
    stage.prepared.wait(shared.ParityOf(chunk));
    cute::SM90_BULK_COPY_S2G::copy(handover.PartOf(stage), handover.bytes, sizeof(handover.bytes));
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();  // Until the stage has been read.
    stage.consumed.arrive();
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    FenceAsyncGlobal();
    handover.flag().store(1, ::cuda::memory_order_release);
  }
}

// The preparing blocks all started before this one, and wait for nothing, so this wait ends.
template <typename T>
__device__ __forceinline__ void AwaitHandover(const Task& task, int chunk) {
  while (HandoverOf<T>(task, chunk).flag().load(::cuda::memory_order_acquire) == 0) continue;
  FenceAsyncGlobal();
}

template <typename T>
__device__ __forceinline__ float* CheckpointAfter(const Batch& batch, const Task& task, int chunk) {
  const bool may_have = (chunk + 1) * kTile <= task.tokens && (chunk + 1) % T::kRank == 0;
  const Slot slot = may_have ? batch.checkpoints.At(RowOf<T>(task, chunk + 1)) : kNoSlot;
  return slot == kNoSlot ? nullptr
                         : StateIn(batch.pool, slot) + task.first_row * T::KeyDim(batch.op.spec);
}

template <typename T>
__device__ __forceinline__ void PrefetchBand(const OperatorView& op, const float* rows) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(rows),
               "r"(kBandRows * T::KeyDim(op.spec) * 4));
}

template <typename T>
__device__ __forceinline__ void PrefetchTiles(const Arguments& arguments, const Task& task,
                                              int chunk, Stage<T>& stage) {
  ForEachTile(arguments, task, chunk, stage,
              [&](Panel& /*panel*/, int /*bytes*/, const CUtensorMap& map, auto... place) {
                cute::SM90_TMA_LOAD::PREFETCH::copy(&map, place...);
              });
}

// The blocks of a wave start together, and would all wait for memory at once. So as a block nears
// its end, each loading warp asks the L2 cache for what the same warp of the next wave will need
// first.
template <typename T>
__device__ __forceinline__ void PrefetchSuccessor(const Arguments& arguments, const Task& task,
                                                  Stage<T>& stage) {
  const int chunk = Warp();
  if (chunk * kTile >= task.tokens) return;
  const RecordLayout& layout = arguments.batch.op.record;
#pragma unroll 1
  for (int token = chunk * kTile + Lane(); token < min((chunk + 1) * kTile, task.tokens);
       token += 32) {
    const std::byte* scalars =
        arguments.batch.input + (task.first_token + token) * layout.input_bytes + task.head * 2;
    if (!T::kChannelDecay) asm volatile("prefetch.global.L2 [%0];" ::"l"(scalars + layout.gate));
    if (T::kDelta) asm volatile("prefetch.global.L2 [%0];" ::"l"(scalars + layout.beta));
  }
  if (Lane() != 0) return;
  PrefetchTiles(arguments, task, chunk, stage);
  if (chunk < T::kBands && task.initial != nullptr) {
    PrefetchBand<T>(arguments.batch.op,
                    task.initial + chunk * kBandRows * T::KeyDim(arguments.batch.op.spec));
  }
}

template <typename T>
__device__ __forceinline__ void Load(const Arguments& arguments, const Task& task,
                                     Shared<T>& shared) {
  constexpr int kStages = Shared<T>::kStages;
  constexpr bool kHasGates = T::kPrepares && !T::kErases;
  if (Warp() >= kStages) return;
  Stage<T>& stage = shared.stages[Warp()];
  for (int chunk = Warp(); chunk * kTile < task.tokens; chunk += kStages) {
    if (!T::kPrepares && Lane() == 0) AwaitHandover<T>(task, chunk);
    // The first chunk's copies get a head start. Later, the gates need not wait for the stage.
    if (chunk == 0 && Lane() == 0) StartCopies(arguments, task, chunk, stage);
    GatePair gates[T::kHeads];
    if constexpr (kHasGates) {
#pragma unroll
      for (int head = 0; head < T::kHeads; ++head) {
        gates[head] = ComputeGates<T>(arguments.batch, task, task.head + head, chunk);
      }
    }
    if (chunk >= kStages) {
      // With few stages, or no preparation, the next warpgroup waits for these copies. From
      // the L2 cache they are quicker.
      if ((kStages == 2 || T::kErases || !T::kPrepares) && Lane() == 0)
        PrefetchTiles(arguments, task, chunk, stage);
      stage.consumed.wait(shared.ParityOf(chunk - kStages));
    }
    if (chunk > 0 && Lane() == 0) StartCopies(arguments, task, chunk, stage);
    if constexpr (kHasGates) {
#pragma unroll
      for (int head = 0; head < T::kHeads; ++head) {
        PublishGates(gates[head], arguments.batch.op.spec.q_scale, stage, head);
      }
    }
    if (T::kScans && T::kOutputs && Lane() == 0) {
      stage.checkpoint = CheckpointAfter<T>(arguments.batch, task, chunk);
    }
    stage.loaded.arrive();
  }
  if (kPrefetches<T>) PrefetchSuccessor(arguments, shared.successor, stage);
}

}  // namespace rondo::cuda::chunk
