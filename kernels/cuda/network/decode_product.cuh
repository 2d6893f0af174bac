// The matrix product of decode, on Hopper. Its time is that of reading the weights, so its first
// aim is to keep memory busy, also while the kernels ahead of it still run.
//
// Work. A cluster takes a tile of outputs, which lie along the long side of wgmma, and up to 128 of
// the batch's rows, which lie along the other. Its blocks each sum a span of the inputs. A block
// has
//
//   a warp that feeds a ring of stages with weights, from before the kernel ahead has ended
//   a warp that adds the rows' inputs to those stages, once it has
//   a warpgroup that multiplies, for each 64 outputs of the tile
//   finishing warps, which add up the cluster's sums and run the epilogue (decode_epilogues.cuh)
//
// A class Span, for each format of weights, does the first three.
//
// Precision. fp32 sums, in an order that follows from the ProductTiling, and not from the rows.
#pragma once

#include <type_traits>

#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/barrier.h"
#include "kernels/cuda/mma/warpgroup.cuh"
#include "kernels/cuda/network/decode_epilogues.cuh"
#include "kernels/cuda/network/decode_plan.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/tensor_map.h"
#include "kernels/round_up.h"

namespace rondo::cuda::decode_product {

constexpr int kRowBytes = kBoxColumns * 2;  // Of a stage's weights or inputs.

// It follows the ring.
template <int Rows>
struct Control {
  cutlass::arch::ClusterTransactionBarrier weights_loaded[kMaxStages];
  cutlass::arch::ClusterTransactionBarrier inputs_loaded[kMaxStages];
  cutlass::arch::ClusterBarrier consumed[kMaxStages];
  FinisherShared<Rows> finishers;
};

// A place in the ring.
struct Turn {
  __device__ void Advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    phase ^= 1;
  }

  int stage = 0;
  int phase = 0;
};

template <bool Fp16>
using Half = std::conditional_t<Fp16, cute::half_t, cute::bfloat16_t>;

__device__ __forceinline__ void SyncWarpgroups(const Arguments& arguments) {
  asm volatile("bar.sync 1, %0;" ::"r"(arguments.warpgroups * kWarpgroupThreads) : "memory");
}

// Ends a warpgroup's work, and leaves its sums where the ring was, as [row, output].
template <int Rows>
__device__ __forceinline__ void LeaveSums(const Arguments& arguments, float (&sums)[Rows / 2],
                                          std::byte* ring) {
  cute::warpgroup_wait<0>();
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);

  // The other warps may still be reading the ring.
  SyncWarpgroups(arguments);
  const int lane = threadIdx.x % 32;
  const int pitch = SumsPitch(arguments.tiling.outputs);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int output = threadIdx.x / 32 * 16 + half * 8 + lane / 4;
    if (output >= arguments.tiling.outputs) break;
    float* column = reinterpret_cast<float*>(ring) + lane % 4 * 2 * pitch + output;
#pragma unroll
    for (int i = 0; i < Rows / 4; ++i) {
      column[(i / 2 * 8 + i % 2) * pitch] = sums[i / 2 * 4 + half * 2 + i % 2];
    }
  }
}

// Only one instantiation has activations. Their code slows a model by about 2%, even if it never
// runs.
template <bool Activates, int Rows>
__device__ __forceinline__ void Finish(const Finisher<Rows>& finisher) {
  switch (finisher.arguments().fusion.epilogue) {
    case Epilogue::kStore:
      return FinishByStoring<Activates>(finisher);
    case Epilogue::kSummarize:
      return FinishBySummarizing(finisher);
    case Epilogue::kConvolve:
      return FinishByConvolving(finisher);
    case Epilogue::kGate:
      return FinishByGating(finisher);
    case Epilogue::kAddToResidual:
      return FinishByAddingToResidual(finisher);
  }
}

// In a cluster, every thread passes its barrier twice: once the sums are there, and once they are
// read.
template <template <int> class Span, int Rows, bool Activates>
__global__ void __launch_bounds__(MostThreads(Rows), 1)
    DecodeProduct(const __grid_constant__ Arguments arguments) {
  static_assert(sizeof(Control<Rows>) <= ControlBytes(Rows));
  extern __shared__ __align__(1024) std::byte memory[];
  auto& control = *reinterpret_cast<Control<Rows>*>(memory + arguments.ring_bytes);
  if (threadIdx.x < arguments.stages) {
    control.weights_loaded[threadIdx.x].init(1);
    control.inputs_loaded[threadIdx.x].init(1);
    control.consumed[threadIdx.x].init(arguments.warpgroups / arguments.shifts * kWarpgroupThreads /
                                       32 * Span<Rows>::kArrivalsOfWarp);
    cutlass::arch::fence_view_async_shared();
  }
  if ((threadIdx.x == 32 && arguments.quantized.data == nullptr) || threadIdx.x == 64) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(
        threadIdx.x == 32 ? &arguments.weight : &arguments.in));
  }
  if (threadIdx.x == 0) control.finishers.sums.Initialize();
  if (arguments.admits_early) AdmitSuccessor();
  __syncthreads();

  const Span<Rows> span(arguments, memory, control);
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  const int role = warp - arguments.warpgroups * (kWarpgroupThreads / 32);
  if (role < 0) {
    if (arguments.product.in.dtype == DType::kFp16) {
      span.template Multiply<true>(warp / 4);
    } else {
      span.template Multiply<false>(warp / 4);
    }
    control.finishers.sums.Arrive();
  } else if (role < kLoadingThreads / 32) {
    if (role == 0) {
      if (threadIdx.x % 32 == 0) span.LoadWeights();
    } else {
      AwaitPredecessor();
      if (threadIdx.x % 32 == 0) span.LoadInputs();
    }
    // It must not arrive before its loads: compute-sanitizer can hold a warp at the arrival, while
    // the others wait for what it loads.
    if (gridDim.x > 1) JoinCluster();
  } else {
    Finish<Activates>(Finisher<Rows>(arguments, reinterpret_cast<float*>(memory), control.finishers,
                                     role * 32 - kLoadingThreads + threadIdx.x % 32));
  }
  __syncwarp();
  // No warp exits while a barrier that counts it is open.
  if (gridDim.x == 1) return __syncthreads();
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
}

template <template <int> class Span, int Rows, bool Activates = false>
cudaError_t LaunchFor(const Arguments& arguments, Queue queue) {
  const cudaError_t error =
      cudaFuncSetAttribute(DecodeProduct<Span, Rows, Activates>,
                           cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes);
  if (error != cudaSuccess) return error;
  const int spans = arguments.tiling.spans;
  const int tiles = arguments.tiling.tiles + CeilDiv(arguments.patch.count, kWarpgroupOutputs);
  return LaunchKernel(
      DecodeProduct<Span, Rows, Activates>,
      {.grid = dim3(spans, CeilDiv(arguments.product.in.count, Rows), tiles),
       .block = dim3(arguments.warpgroups * kWarpgroupThreads + kLoadingThreads +
                     arguments.finishing_threads),
       .shared_bytes = static_cast<size_t>(arguments.ring_bytes) + ControlBytes(Rows),
       .stream = queue.stream,
       .overlaps = queue.overlaps,
       .cluster = spans > 1 ? static_cast<unsigned>(spans) : 0},
      arguments);
}

}  // namespace rondo::cuda::decode_product
