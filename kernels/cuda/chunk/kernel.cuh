// The fused chunk scan for Hopper: raw inputs to outputs and final state in one kernel.
//
// Legend, for one chunk of 64 tokens. Q, K: 64 x 128. V, U, O: 64 x value_dim. S: value_dim x 128.
// G: the running sum of log-decays from the chunk's start; G_C: its last value. With ~ for a
// product under the decay exp(G_i - G_j) that keeps only j <= i,
//
//   P = Q ~ K^T
//   T = (I + diag(beta) (K ~ K^T below the diagonal))^-1 diag(beta)
//   U = T (V - (K exp G) S^T)          or diag(beta) V without the delta rule
//   O = (Q exp G) S^T + P U
//   S = S exp(G_C) + U^T (K exp(G_C - G))
//
// Work. A block takes one or two bands of 64 rows of S through a whole segment. Its warpgroups form
// a pipeline over a ring of stages: one loads (load.cuh), one finds P and T (prepare.cuh), and one
// for each band runs the last three lines (scan.cuh). Rows of S are independent, so the number of
// bands in a block changes no bit.
//
// Precision. Products take bf16 and accumulate in fp32; S itself is never rounded, only its copy as
// an operand. T has 16 bits. No exponent is ever positive.
#pragma once

#include "cutlass/arch/reg_reconfig.h"
#include "kernels/cuda/chunk/launch.h"
#include "kernels/cuda/chunk/load.cuh"
#include "kernels/cuda/chunk/prepare.cuh"
#include "kernels/cuda/chunk/scan.cuh"

namespace rondo::cuda::chunk {

template <typename T>
inline constexpr int kThreads = (2 + T::kBands) * kWarpgroup;

// Registers a thread, by role. They add up to no more than the block is launched with.
template <typename T>
struct Registers {
  static constexpr int kAtLaunch = 65536 / kThreads<T> / 8 * 8;
  static constexpr int kLoad = T::kBands == 1 ? 56 : T::kChannelDecay ? 24 : 40;
  static constexpr int kPrepare = T::kBands == 1 ? 216 : T::kChannelDecay ? 136 : 104;
  static constexpr int kScan = T::kBands == 1 ? 232 : T::kChannelDecay ? 176 : 184;
  static_assert(kLoad + kPrepare + T::kBands * kScan <= kAtLaunch * (2 + T::kBands));

  template <int Count>
  static __device__ __forceinline__ void Set() {
    if constexpr (Count < kAtLaunch) {
      cutlass::arch::warpgroup_reg_dealloc<Count>();
    } else {
      cutlass::arch::warpgroup_reg_alloc<Count>();
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads<T>, 1) ChunkScan(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  Shared<T>& shared = *reinterpret_cast<Shared<T>*>(memory);
  const Batch& batch = arguments.batch;
  const OperatorSpec& spec = batch.op.spec;

  if (threadIdx.x < Shared<T>::kStages) {
    Stage<T>& stage = shared.stages[threadIdx.x];
    stage.loaded.init(32);
    stage.prepared.init(kWarpgroup);
    stage.consumed.init(T::kBands * kWarpgroup);
    FenceAsync();
  }
  if (threadIdx.x == kWarpgroup) {
    const int blocks_per_segment = spec.value_heads * spec.value_dim / (T::kBands * kTile);
    const int first_row = blockIdx.x % blocks_per_segment * T::kBands * kTile;
    shared.task = {.segment = batch.segments[blockIdx.x / blocks_per_segment],
                   .first_row = first_row,
                   .head = first_row / spec.value_dim};
  }
  const Task& task = shared.task;
  __syncthreads();

  using Budget = Registers<T>;
  const int role = __shfl_sync(~0U, threadIdx.x / kWarpgroup, 0);
  if (role == 0) {
    Budget::template Set<Budget::kLoad>();
    Load(arguments, task, shared);
  } else if (role == 1) {
    Budget::template Set<Budget::kPrepare>();
    Prepare(batch.op, task, shared);
  } else {
    Budget::template Set<Budget::kScan>();
    Scanner<T>(batch, task, T::kBands == 1 ? 0 : role - 2).Run(shared);
  }
}

template <typename T>
cudaError_t Launch(const Arguments& arguments, cudaStream_t stream) {
  constexpr int kBytes = sizeof(Shared<T>);
  static_assert(kBytes <= 227 * 1024);
  const cudaError_t error =
      cudaFuncSetAttribute(ChunkScan<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  if (error != cudaSuccess) return error;
  const Batch& batch = arguments.batch;
  const int blocks = batch.num_segments * (batch.op.slot.rows / (T::kBands * kTile));
  ChunkScan<T><<<blocks, kThreads<T>, kBytes, stream>>>(arguments);
  return cudaGetLastError();
}

}  // namespace rondo::cuda::chunk
