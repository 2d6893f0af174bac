// The GEMM for a decode's rows, on Hopper:
//
//   out[M, N] = epilogue(in[M, K] · weight[N, K]ᵀ)        M rows, K inputs and N outputs
//
// With few rows its time is that of reading the weights. So its first aim is to keep memory busy,
// even while the previous kernel is still running (PDL: see overlap.cuh).
//
// Work. The operands are swapped: outputs are wgmma's M side, and rows are its N side. A cluster
// takes a tile of up to 192 outputs and up to 128 rows, and its blocks split K. The grid is
// (splits, blocks of rows, tiles). A block has
//
//   a producer warp that loads weights into a ring of stages, before the previous kernel has ended
//   a producer warp that loads the rows' inputs into the same stages, once it has
//   a consumer warpgroup for each 64 outputs of the tile, or for each slice of K
//   epilogue warps, which add up the cluster's sums and finish them (decode_epilogues.cuh)
//
// The producers and consumers are a Mainloop class, from decode_dense.cu or decode_quantized.cu.
//
// Precision. 16-bit operands and fp32 sums, in an order that depends on the ProductTiling and not
// on the rows.
#pragma once

#include <type_traits>

#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/barrier.h"
#include "kernels/cuda/mma/pipeline_state.cuh"
#include "kernels/cuda/mma/warpgroup.cuh"
#include "kernels/cuda/network/decode_convolution.cuh"
#include "kernels/cuda/network/decode_epilogues.cuh"
#include "kernels/cuda/network/decode_plan.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/tensor_map.h"
#include "kernels/round_up.h"

namespace rondo::cuda::decode_product {

// A block's barriers and its epilogue's shared memory, which lie after the ring.
template <int Rows>
struct Control {
  cutlass::arch::ClusterTransactionBarrier weights_loaded[kMaxStages];
  cutlass::arch::ClusterTransactionBarrier inputs_loaded[kMaxStages];
  cutlass::arch::ClusterBarrier consumed[kMaxStages];
  EpilogueShared<Rows> epilogue;
};

// Waits until the consumers have released the stage that the mainloop's step `step` is to fill.
template <int Rows>
__device__ __forceinline__ void AwaitFreeStage(const Arguments& arguments, Control<Rows>& control,
                                               int step, PipelineState state) {
  if (step >= arguments.stages) control.consumed[state.stage].wait(state.phase ^ 1);
}

template <bool Fp16>
using Half = std::conditional_t<Fp16, cute::half_t, cute::bfloat16_t>;

// The wgmma that reads both operands from shared memory.
template <bool Fp16, int Rows>
using SharedWgmma =
    decltype(cute::SM90::GMMA::ss_op_selector<Half<Fp16>, Half<Fp16>, float, wgmma::Shape<Rows>>());

__device__ __forceinline__ void SyncWarpgroups(const Arguments& arguments) {
  asm volatile("bar.sync 1, %0;" ::"r"(arguments.warpgroups * kWarpgroupThreads) : "memory");
}

// Waits for a consumer's last wgmma, and writes its sums over the ring, as [row, output].
template <int Rows>
__device__ __forceinline__ void StoreSumsInRing(const Arguments& arguments, float (&sums)[Rows / 2],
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
__device__ __forceinline__ void RunEpilogue(const EpilogueThread<Rows>& thread) {
  switch (thread.arguments().fusion.epilogue) {
    case Epilogue::kStore:
      return StoreEpilogue<Activates>(thread);
    case Epilogue::kSummarize:
      return SummarizeEpilogue(thread);
    case Epilogue::kConvolve:
      return ConvolveEpilogue(thread);
    case Epilogue::kGate:
      return GateEpilogue(thread);
    case Epilogue::kAddToResidual:
      return ResidualEpilogue(thread);
  }
}

// In a cluster, every thread passes the cluster's barrier twice: once all blocks have written their
// sums, and once those have been read.
template <template <int> class Mainloop, int Rows, bool Activates>
__global__ void __launch_bounds__(MostThreads(Rows), 1)
    DecodeProduct(const __grid_constant__ Arguments arguments) {
  static_assert(sizeof(Control<Rows>) <= ControlBytes(Rows));
  extern __shared__ __align__(1024) std::byte memory[];
  auto& control = *reinterpret_cast<Control<Rows>*>(memory + arguments.ring_bytes);
  if (threadIdx.x < arguments.stages) {
    control.weights_loaded[threadIdx.x].init(1);
    control.inputs_loaded[threadIdx.x].init(1);
    control.consumed[threadIdx.x].init(arguments.warpgroups / arguments.k_slices *
                                       kWarpgroupThreads / 32 * Mainloop<Rows>::kArrivalsPerWarp);
    cutlass::arch::fence_view_async_shared();
  }
  if ((threadIdx.x == 32 && arguments.quantized.data == nullptr) || threadIdx.x == 64) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(
        threadIdx.x == 32 ? &arguments.weight : &arguments.in));
  }
  if (threadIdx.x == 0) control.epilogue.sums.Initialize();
  if (arguments.admits_early) AdmitSuccessor();
  __syncthreads();

  const Mainloop<Rows> mainloop(arguments, memory, control);
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  const int role = warp - arguments.warpgroups * (kWarpgroupThreads / 32);
  if (role < 0) {
    if (arguments.product.in.dtype == DType::kFp16) {
      mainloop.template Multiply<true>(warp / 4);
    } else {
      mainloop.template Multiply<false>(warp / 4);
    }
    control.epilogue.sums.Arrive();
  } else if (role < kProducerThreads / 32) {
    if (role == 0) {
      if (threadIdx.x % 32 == 0) mainloop.LoadWeights();
    } else {
      AwaitPredecessor();
      if (threadIdx.x % 32 == 0) mainloop.LoadInputs();
    }
    // A producer must not arrive at the barrier before it has issued its loads. compute-sanitizer
    // can hold a warp at its arrival, and the consumers would then wait for those loads forever.
    if (gridDim.x > 1) SyncCluster();
  } else {
    RunEpilogue<Activates>(EpilogueThread<Rows>(arguments, reinterpret_cast<float*>(memory),
                                                control.epilogue,
                                                role * 32 - kProducerThreads + threadIdx.x % 32));
  }
  __syncwarp();
  // No warp may exit while a barrier that counts it is still open, and no block while another may
  // still read its sums.
  if (gridDim.x == 1) return __syncthreads();
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
}

template <template <int> class Mainloop, int Rows, bool Activates = false>
cudaError_t LaunchFor(const Arguments& arguments, Queue queue) {
  const cudaError_t error =
      SetSharedLimit(DecodeProduct<Mainloop, Rows, Activates>, kMaxSharedBytes);
  if (error != cudaSuccess) return error;
  const int splits = arguments.tiling.splits;
  const int tiles = arguments.tiling.tiles + CeilDiv(arguments.patch.count, kWarpgroupOutputs);
  return LaunchKernel(DecodeProduct<Mainloop, Rows, Activates>,
                      {.grid = dim3(splits, CeilDiv(arguments.product.in.count, Rows), tiles),
                       .block = dim3(arguments.warpgroups * kWarpgroupThreads + kProducerThreads +
                                     arguments.epilogue_threads),
                       .shared_bytes = static_cast<size_t>(arguments.ring_bytes) +
                                       ControlBytes(Rows) + arguments.PartialSumsBytes(),
                       .stream = queue.stream,
                       .overlaps = queue.overlaps,
                       .cluster = splits > 1 ? static_cast<unsigned>(splits) : 0},
                      arguments);
}

// Launches the instantiation for `arguments.block_rows`.
template <template <int> class Mainloop>
cudaError_t LaunchForBlockRows(const Arguments& arguments, Queue queue) {
  switch (arguments.block_rows) {
    case kBlockRows[0]:
      return LaunchFor<Mainloop, kBlockRows[0]>(arguments, queue);
    case kBlockRows[1]:
      return LaunchFor<Mainloop, kBlockRows[1]>(arguments, queue);
    case kBlockRows[2]:
      return LaunchFor<Mainloop, kBlockRows[2]>(arguments, queue);
    default:
      return LaunchFor<Mainloop, kBlockRows[3]>(arguments, queue);
  }
}

}  // namespace rondo::cuda::decode_product
