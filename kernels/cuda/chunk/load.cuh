// The loading warpgroup. Each warp looks after one stage: it stores the last chunk's outputs,
// starts the TMA copies of the next chunk's tiles, and computes the gates that are a scalar for
// each token and head. With `gdn`, it also finds the queries' norms, while the chunk is prepared.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "kernels/cuda/chunk/delta.cuh"
#include "kernels/cuda/chunk/handover.cuh"
#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/chunk/store.cuh"
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/quick_gates.cuh"
#include "kernels/gates.h"
#include "kernels/round_up.h"

namespace rondo::cuda::chunk {

// The gates of a lane's two rows of a chunk.
struct GatePair {
  float2 log_decay;  // Running sums, in base 2.
  float2 beta;
  float2 lambda;  // Only for `mamba3`, whose `beta` is the step size.
};

template <typename T>
__device__ __forceinline__ GatePair ComputeGates(const Batch& batch, const Task& task, int head,
                                                 int chunk) {
  const OperatorView& op = batch.op;
  const DType dtype = Assume16Bit(op.spec.dtype);
  const int first = chunk * kTile + 2 * NoHoist(Lane());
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
    // gates after a huge one are not rounded away.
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
  const int lane = NoHoist(Lane());
  const auto put = [&](float* vector, float2 pair) {
    reinterpret_cast<float2*>(vector)[lane] = pair;
  };
  const float2 sums = gates.log_decay;
  const float2 decays = {Exp2(sums.x), Exp2(sums.y)};
  float2 beta = gates.beta;
  if constexpr (T::kTrapezoid) {
    const float2 own = gates.beta * gates.lambda;
    const float2 of_last = gates.beta * (float2{1, 1} - gates.lambda);
    constexpr int kLanes = (T::kRank + 1) / 2;  // To the token after the lane's last.
    const float shuffled = __shfl_down_sync(~0U, of_last.x, kLanes);
    const float next = Lane() + kLanes < 32 ? shuffled : 0;
    beta = own + float2{T::kRank == 1 ? of_last.y : next, next};
    put(stage.trapezoid.step, gates.beta);
    put(stage.trapezoid.own_weight, own);
    if (Lane() == 0) stage.trapezoid.last_weight = of_last.x;
  }
  put(vectors.beta, T::kDelta || T::kTrapezoid ? beta : beta * q_scale);
  put(vectors.query_scale, T::kFamily == Family::kGdn ? decays : decays * q_scale);
  if (T::kDelta) put(vectors.key_scale, decays);
  if (T::kChannelDecay) return;

  const float total = __shfl_sync(~0U, sums.y, 31);
  const float2 remaining = {Exp2(total - sums.x), Exp2(total - sums.y)};
  put(vectors.log_decay, sums);
  put(vectors.update_scale, T::kDelta ? remaining : SplitScales(remaining * beta));
  if (Lane() == 31) stage.chunk_decay[head] = decays.y;
}

template <typename T>
__device__ __forceinline__ void PrefetchMaps(const Maps& maps) {
  const auto prefetch = [](const CUtensorMap& map) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&map));
  };
  prefetch(maps.records);
  if (T::kScans && T::kOutputs) prefetch(maps.outputs);
  if (!T::kPadded || !T::kReadsKeys) return;
  prefetch(maps.keys);
  if (T::kOutputs) prefetch(maps.queries);
  if (T::kChannelDecay) prefetch(maps.gates);
  if (T::kErases) prefetch(maps.rates);
}

// Between two runs of a layer, the other layers' weights evict these from the L2 cache.
template <typename T>
__device__ __forceinline__ void PrefetchParameters(const OperatorView& op, int head) {
  for (const float* parameter : {op.rate, op.dt_bias, op.d}) {
    if (!T::kChannelDecay && parameter != nullptr) PrefetchToL2(parameter + head);
  }
}

// Calls visit(panel, bytes, map, coordinates...) for each of a chunk's tiles.
template <typename T, typename Visit>
__device__ __forceinline__ void ForEachTile(const Arguments& arguments, const Task& task, int chunk,
                                            Stage<T>& stage, Visit visit) {
  const Maps& maps = arguments.maps;
  const RecordLayout& record = arguments.batch.op.record;
  const int row = RowOf<T>(task, chunk);
  const int key_head = task.key_head;
  const int first_row = task.first_row;
  const auto of_record = [&](Panel& panel, int64_t offset, int element) {
    visit(panel, sizeof(Panel) / T::kRank, maps.records, static_cast<int>(offset) / 2 + element,
          row);
  };
  const auto of_head = [&](auto& panels, const CUtensorMap& map, int64_t offset, int head) {
#pragma unroll
    for (int i = 0; i < T::kKeyPanels; ++i) {
      if (T::kPadded) {
        visit(panels[i], sizeof(Panel), map, i * kTile, head, 0, row);
      } else {
        of_record(panels[i], offset, head * kMaxKeyDim + i * kTile);
      }
    }
  };
  if constexpr (T::kReadsKeys) {
    if constexpr (T::kOutputs) of_head(stage.queries, maps.queries, record.query, key_head);
    of_head(stage.keys, maps.keys, record.key, key_head);
    if constexpr (T::kChannelDecay) of_head(stage.gates, maps.gates, record.gate, task.head);
    if constexpr (T::kErases) of_head(stage.rates, maps.rates, record.beta, task.head);
    if constexpr (T::kTrapezoid) of_record(stage.scores[0], record.angle, 0);
  }
  if (T::kScans && (T::kOutputs || task.transition_row < 0)) {
#pragma unroll
    for (int i = 0; i < T::kBands; ++i)
      of_record(stage.values[i], record.value, first_row + i * kTile);
  }
}

template <typename T>
__device__ __forceinline__ void StartCopies(const Arguments& arguments, const Task& task, int chunk,
                                            Stage<T>& stage, StageSync& sync) {
  ForEachTile(arguments, task, chunk, stage,
              [&](Panel& panel, int bytes, const CUtensorMap& map, auto... place) {
                sync.loaded.expect_transaction(bytes);
                cute::SM90_TMA_LOAD::copy(
                    &map, reinterpret_cast<uint64_t*>(&sync.loaded),
                    static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL), &panel,
                    place...);
              });
  if constexpr (!T::kPrepares) {
    constexpr int kBytes = sizeof(Handover<T>::bytes);
    sync.loaded.expect_transaction(kBytes);
    cute::SM90_BULK_COPY_G2S::copy(HandoverOf<T>(task, chunk).bytes,
                                   reinterpret_cast<uint64_t*>(&sync.loaded),
                                   Handover<T>::PartOf(stage), kBytes);
  }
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
  PrefetchRangeToL2(rows, kBandRows * T::KeyDim(op.spec));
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
__device__ __forceinline__ void PrefetchNextWave(const Arguments& arguments, const Task& task,
                                                 Stage<T>& stage) {
  const int chunk = Warp();
  if (chunk * kTile >= task.tokens) return;
  const RecordLayout& layout = arguments.batch.op.record;
#pragma unroll 1
  for (int token = chunk * kTile + Lane(); token < min((chunk + 1) * kTile, task.tokens);
       token += 32) {
    const std::byte* scalars =
        arguments.batch.input + (task.first_token + token) * layout.input_bytes + task.head * 2;
    if (!T::kChannelDecay) PrefetchToL2(scalars + layout.gate);
    if (T::kDelta) PrefetchToL2(scalars + layout.beta);
  }
  if (!ElectLane()) return;
  PrefetchTiles(arguments, task, chunk, stage);
  if (chunk < T::kBands && task.initial != nullptr) {
    PrefetchBand<T>(arguments.batch.op,
                    task.initial + chunk * kBandRows * T::KeyDim(arguments.batch.op.spec));
  }
}

template <typename T>
__device__ __forceinline__ void NormalizeChunk(const OperatorSpec& spec, const Task& task,
                                               int chunk, Stage<T>& stage, StageSync& sync) {
  sync.loaded.wait(Shared<T>::ParityOf(chunk));
  if (ArrivesClean(spec.dtype, task.tokens - chunk * kTile)) {
#pragma unroll 1
    for (int block = 0; block < kBlocks; ++block) FindQueryNorms(spec.q_scale, block, stage);
  }
  if (!T::kScans) FenceAsync();  // A bulk copy will read them: see SendHandovers.
  sync.prepared.arrive();
}

template <typename T>
__device__ __forceinline__ void Load(const Arguments& arguments, const Task& task,
                                     Shared<T>& shared) {
  constexpr int kStages = Shared<T>::kStages;
  constexpr bool kComputesGates = T::kPrepares && (T::kDelta || !T::kChannelDecay);
  if (Warp() >= kStages) return;
  Stage<T>& stage = shared.stages[Warp()];
  StageSync& sync = shared.syncs[Warp()];
  const auto drain = [&](int chunk) {
    if constexpr (T::kGates) {
      shared.gated[Warp()].wait(shared.ParityOf(chunk));
    } else {
      sync.consumed.wait(shared.ParityOf(chunk));
    }
    // This also orders the scan's accesses before TMA's, so the scan needs no fence of its own.
    FenceAsync();
    StoreStagedOutput(arguments, task, chunk, stage);
  };
  for (int chunk = Warp(); chunk * kTile < task.tokens; chunk += kStages) {
    if (!T::kPrepares && ElectLane()) AwaitHandover<T>(task, chunk);
    // The first chunk's copies start before its gates are computed. For later chunks the gates come
    // first, since they do not need the stage to be free.
    if (chunk == 0 && ElectLane()) StartCopies(arguments, task, chunk, stage, sync);
    GatePair gates[T::kHeads];
    if constexpr (kComputesGates) {
#pragma unroll
      for (int head = 0; head < T::kHeads; ++head) {
        gates[head] = ComputeGates<T>(arguments.batch, task, task.head + head, chunk);
      }
    }
    if (chunk >= kStages) {
      // With few stages, or no preparation, the next warpgroup ends up waiting for these copies. So
      // the tiles are prefetched to the L2 cache while the stage is still in use.
      if ((kStages == 2 || T::kErases || !T::kPrepares) && ElectLane())
        PrefetchTiles(arguments, task, chunk, stage);
      drain(chunk - kStages);
    }
    if (chunk > 0 && ElectLane()) StartCopies(arguments, task, chunk, stage, sync);
    if constexpr (kComputesGates) {
#pragma unroll
      for (int head = 0; head < T::kHeads; ++head) {
        PublishGates(gates[head], arguments.batch.op.spec.q_scale, stage, head);
      }
    }
    if (T::kScans && T::kOutputs && Lane() == 0) {
      sync.checkpoint = CheckpointAfter<T>(arguments.batch, task, chunk);
    }
    sync.loaded.arrive();
    if constexpr (T::kLoadersNormalize)
      NormalizeChunk(arguments.batch.op.spec, task, chunk, stage, sync);
  }
  if (kPrefetchesNextWave<T>) PrefetchNextWave(arguments, shared.next_wave, stage);
  const int later_chunks = CeilDiv(task.tokens, kTile) - 1 - NoHoist(Warp());
  if (T::kScans && T::kOutputs && later_chunks >= 0) {
    drain(Warp() + later_chunks / kStages * kStages);
  }
}

}  // namespace rondo::cuda::chunk
