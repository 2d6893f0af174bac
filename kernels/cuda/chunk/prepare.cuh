// The preparing warpgroup: all of a chunk's work that does not depend on the state.
#pragma once

#include "kernels/cuda/chunk/channel_decay.cuh"
#include "kernels/cuda/chunk/head_decay.cuh"
#include "kernels/cuda/chunk/rotary.cuh"
#include "kernels/cuda/chunk/rwkv7.cuh"
#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/chunk/trapezoid.cuh"
#include "kernels/gates.h"

namespace rondo::cuda::chunk {

// Makes q, k and v bf16, whose range the state and the scores need, and clears the rows past the
// segment's end, which hold whatever came next in the batch.
template <typename T>
__device__ __forceinline__ void CleanInputs(const OperatorSpec& spec, int tokens, Stage<T>& stage) {
  if (ArrivesClean(spec.dtype, tokens)) return;
  const auto clean = [&]<int N>(Panel(&panels)[N]) {
#pragma unroll 2
    for (int i = NoHoist(Thread()); i < N * kTile * 8; i += kWarpgroupThreads) {
      uint4& piece = reinterpret_cast<uint4*>(panels)[i];
      if (i / 8 % kTile >= tokens) {
        piece = {};
      } else if (spec.dtype == DType::kFp16) {
        const uint4 x = piece;
        piece = {Pack(UnpackFp16(x.x)), Pack(UnpackFp16(x.y)), Pack(UnpackFp16(x.z)),
                 Pack(UnpackFp16(x.w))};
      }
    }
  };
  if constexpr (T::kReadsKeys && T::kOutputs) clean(stage.queries);
  if (T::kReadsKeys) clean(stage.keys);
  if (T::kScans) clean(stage.values);
  FenceAsync();
  SyncWarpgroup();
  // The loading warps find the norms only for chunks that arrive clean.
  if constexpr (T::kLoadersNormalize) FindQueryNorms(spec.q_scale, Warp(), stage);
}

template <typename T>
__device__ __forceinline__ void Prepare(const OperatorView& op, const Task& task, int preparer,
                                        Shared<T>& shared) {
  auto& scratch = shared.scratch[preparer];
  float rate = 0;
  Optional<T::kTrapezoid, Rotator<T>> rotator;
  if constexpr (T::kTrapezoid) {
    rotator.LoadParameters(op, task.head);
  } else if constexpr (T::kPrepares && T::kErases) {
    LoadRwkv7Parameters(op, task.head, scratch);
  } else if constexpr (T::kPrepares && T::kChannelDecay) {
    static_assert(kMaxKeyDim == kWarpgroupThreads);
    const int channel = min(Thread(), T::KeyDim(op.spec) - 1);  // Any bias will do for padding.
    const GateParameters gate =
        LoadGateParameters(op, task.head, task.head * T::KeyDim(op.spec) + channel);
    rate = gate.rate;
    scratch.biases[Thread()] = gate.bias * kLog2E;
    SyncWarpgroup();
  }
  // With few registers this is a reference, so that each use reads it again from shared memory.
  std::conditional_t<T::kFewRegisters, const int&, const int> tokens = task.tokens;
  for (int chunk = preparer; chunk * kTile < tokens; chunk += T::kPreparers) {
    Stage<T>& stage = shared.StageOf(chunk);
    // Two preparers in lockstep would compete for the same execution units, and then both be idle.
    // So each starts a chunk only once the other is part of the way through the previous one.
    if (T::kPreparers > 1 && chunk > 0) shared.stagger.wait((chunk - 1) % 2);
    shared.SyncOf(chunk).loaded.wait(shared.ParityOf(chunk));
    CleanInputs(op.spec, tokens - chunk * kTile, stage);
    const auto start_next_preparer = [&] {
      if (T::kPreparers > 1) shared.stagger.arrive();
    };
    if constexpr (T::kTrapezoid) {
      rotator.Rotate(op, task, chunk, shared, scratch, start_next_preparer);
      PrepareTrapezoid(op.spec.q_scale, stage);
    } else if constexpr (T::kPrepares && T::kErases) {
      PrepareRwkv7(op.spec, tokens - chunk * kTile, stage, scratch, start_next_preparer);
    } else if constexpr (T::kPrepares && T::kChannelDecay) {
      PrepareChannelDecay(op.spec, rate, tokens - chunk * kTile, stage, scratch,
                          start_next_preparer);
    } else if constexpr (T::kPrepares && T::kDelta) {
      PrepareGdn(stage, start_next_preparer);
    } else if constexpr (T::kPrepares && T::kOutputs) {
      PrepareAdditive(stage);
    }
    FenceAsync();
    shared.SyncOf(chunk).prepared.arrive();
  }
}

}  // namespace rondo::cuda::chunk
