// Applies an OutputNorm to the outputs of one block of recurrent.cu, which has a band of a head's
// rows.
//
// Work. A warp takes a part of one token's outputs. For the norm of a head, the head's bands are a
// cluster, and send each other their parts' squares.
//
// Precision. fp32. Parts are the same whatever the height of a band, and are added in order.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cuda/ptx>

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/output_norm.h"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda {

// The object lies in shared memory. Every thread of the block calls Start, FetchGates and Finish,
// in that order. Before Finish, one thread calls Put for each output.
template <int BandRows>
class alignas(16) BandNorm {
 public:
  // `column` is the index of the band's first output in a token's record.
  __device__ void Start(const OutputNorm& norm, [[maybe_unused]] const Segment& segment,
                        int column) {
    if (threadIdx.x < BandRows / 4) {
      __pipeline_memcpy_async(&weights_[threadIdx.x * 4], norm.weight + column + threadIdx.x * 4,
                              16);
    }
#if __CUDA_ARCH__ >= 900
    if (norm.deferred.parts > 0) return;
    if (threadIdx.x == 0) {
      namespace ptx = ::cuda::ptx;
      ptx::mbarrier_init(&arrived_, 1);
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &arrived_,
                                     segment.num_tokens * HeadParts() * sizeof(float));
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __cluster_barrier_arrive_relaxed();
#endif
  }

  // The previous kernel writes the gates, so this must follow AwaitResults.
  __device__ void FetchGates(const OutputNorm& norm, const Batch& batch, const Segment& segment,
                             int column) {
    const int token = threadIdx.x / (BandRows / 8);
    const int row = threadIdx.x % (BandRows / 8) * 8;
    if (token < segment.num_tokens) {
      const std::byte* record =
          batch.input + (segment.first_token + token) * batch.op.record.input_bytes;
      __pipeline_memcpy_async(&gates_[token][row], record + norm.gate + (column + row) * 2, 16);
    }
    __pipeline_commit();
  }

  __device__ void Put(int token, int row, float output) { outputs_[token][row] = output; }

  __device__ void Finish(const OutputNorm& norm, const Batch& batch, const Segment& segment,
                         int column) {
    __pipeline_wait_prior(0);
    __syncthreads();
    const DType dtype = Assume16Bit(batch.op.spec.dtype);
    const bool deferred = norm.deferred.parts > 0;
    const auto for_each_part = [&](auto visit) {
#pragma unroll 1
      for (int i = threadIdx.x / 32; i < segment.num_tokens * kParts; i += blockDim.x / 32) {
        visit(i / kParts, i % kParts * OutputNorm::kPartColumns + threadIdx.x % 32);
      }
    };
    const auto store = [&](int token, int row, float x) {
      std::byte* outputs =
          batch.output + (segment.first_token + token) * batch.op.record.output_bytes;
      StoreFloat(dtype, x, outputs, column + row);
    };

    if (!deferred) AwaitCluster();
    for_each_part([&](int token, int row) {
      const float gate = Activate(norm.activation, Strip<1>{ToFloat(dtype, gates_[token][row])})[0];
      const float gated = outputs_[token][row] * gate;
      const float x = norm.norm == GateNorm::kAfterGate ? gated : outputs_[token][row];
      float squares = __fmul_rn(x, x);
#pragma unroll
      for (int lanes = 1; lanes < 32; lanes *= 2) squares += __shfl_xor_sync(~0U, squares, lanes);
      outputs_[token][row] = gated * weights_[row];
      if (!deferred) return Send(token, blockIdx.x * kParts + row / 32, squares);
      store(token, row, outputs_[token][row]);
      if (row % 32 == 0)
        norm.deferred.SquaresOf(segment.first_token + token)[(column + row) / 32] = squares;
    });
    if (deferred) return;

    AwaitSquares();
    for_each_part([&](int token, int row) {
      float squares = 0;
      for (int part = 0; part < HeadParts(); ++part) squares += squares_[token][part];
      const float mean = __fdividef(squares, HeadParts() * OutputNorm::kPartColumns);
      store(token, row, outputs_[token][row] * rsqrtf(mean + norm.epsilon));
    });
  }

 private:
  static constexpr int kParts = BandRows / OutputNorm::kPartColumns;
  static_assert(OutputNorm::kPartColumns == 32, "a part is a warp's");

  static __device__ int HeadParts() { return gridDim.x * kParts; }

  // No block may write to another's shared memory until that one is ready.
  static __device__ void AwaitCluster() {
#if __CUDA_ARCH__ >= 900
    __cluster_barrier_wait();
#endif
  }

  // Gives a part's sum of squares to every block of the cluster. It uses asynchronous stores, since
  // a cluster's barrier would also wait for the stores to the journal.
  __device__ void Send([[maybe_unused]] int token, [[maybe_unused]] int part,
                       [[maybe_unused]] float squares) {
#if __CUDA_ARCH__ >= 900
    const unsigned band = threadIdx.x % 32;
    if (band >= gridDim.x) return;
    ::cuda::ptx::st_async(
        static_cast<float*>(__cluster_map_shared_rank(&squares_[token][part], band)), squares,
        static_cast<uint64_t*>(__cluster_map_shared_rank(&arrived_, band)));
#endif
  }

  __device__ void AwaitSquares() {
#if __CUDA_ARCH__ >= 900
    while (!::cuda::ptx::mbarrier_try_wait_parity(&arrived_, 0)) {
    }
#endif
  }

  float weights_[BandRows];
  uint16_t gates_[kMaxDecodeTokens][BandRows];
  float outputs_[kMaxDecodeTokens][BandRows];
  float squares_[kMaxDecodeTokens][OutputNorm::kMaxHeadParts];
  uint64_t arrived_;
};

}  // namespace rondo::cuda
