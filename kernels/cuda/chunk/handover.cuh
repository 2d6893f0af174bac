// How a kPrepareOnly launch hands prepared chunks to the kScanOnly launch that runs beside it. Each
// chunk has a buffer in the workspace, with a flag that is set once the buffer is complete.
#pragma once

#include <cuda/atomic>

#include "cute/arch/copy_sm90_tma.hpp"
#include "kernels/cuda/chunk/stage.cuh"

namespace rondo::cuda::chunk {

// A prepared chunk in the workspace. If each head has a single decay, preparation leaves the
// queries and keys as they are, so they are skipped here, and the scan reads them from the records.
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
__device__ __forceinline__ Handover<T>& HandoverOf(const Task& task, int chunk) {
  return static_cast<Handover<T>*>(task.handovers)[chunk * task.chunk_stride];
}

// Orders a thread's accesses to global memory with those of TMA.
__device__ __forceinline__ void FenceAsyncGlobal() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Every thread of a kPrepareOnly block calls this, before the block lets kScanOnly start.
template <typename T>
__device__ __forceinline__ void ClearHandovers(const Task& task) {
  for (int chunk = threadIdx.x; chunk * kTile < task.tokens; chunk += blockDim.x) {
    HandoverOf<T>(task, chunk).flag().store(0, ::cuda::memory_order_relaxed);
  }
  __threadfence();
  __syncthreads();
}

// What kPrepareOnly runs in place of the scan: one thread for each stage copies it out.
template <typename T>
__device__ __forceinline__ void SendHandovers(const Task& task, Shared<T>& shared) {
  constexpr int kStages = Shared<T>::kStages;
  if (Warp() >= kStages || Lane() != 0) return;
  Stage<T>& stage = shared.stages[Warp()];
  StageSync& sync = shared.syncs[Warp()];
  for (int chunk = Warp(); chunk * kTile < task.tokens; chunk += kStages) {
    Handover<T>& handover = HandoverOf<T>(task, chunk);
    sync.prepared.wait(shared.ParityOf(chunk));
    cute::SM90_BULK_COPY_S2G::copy(handover.PartOf(stage), handover.bytes, sizeof(handover.bytes));
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();  // Until the stage has been read.
    sync.consumed.arrive();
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

}  // namespace rondo::cuda::chunk
