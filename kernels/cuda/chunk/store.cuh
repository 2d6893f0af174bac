// Writes a chunk's outputs. A scanning warpgroup leaves 16-bit outputs in the stage, in place of
// its values, and the stage's loading warp stores them before it refills the stage. So they cost
// the scan, which is the critical path, no barrier and no global store.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "kernels/cuda/chunk/stage.cuh"

namespace rondo::cuda::chunk {
namespace internal {

// The address of the output of row `row` of the task's chunks, at row `state_row` of the block's
// state.
template <typename T>
__device__ __forceinline__ std::byte* OutputAt(const Batch& batch, const Task& task, unsigned row,
                                               int state_row, int element_bytes) {
  const int element = row % T::kRank * batch.op.slot.rows + task.first_row + state_row;
  const int token = task.first_token + row / T::kRank;
  return batch.output + token * batch.op.record.output_bytes + element * element_bytes;
}

// The end of the rows that have an output, among those with the rank of `row`. It is 0 for a rank
// that the layer lacks.
template <typename T>
__device__ __forceinline__ int EndOfRank(const Batch& batch, const Task& task, unsigned row) {
  return T::kRank == 1 || row % T::kRank < batch.op.slot.rank ? task.tokens : 0;
}

// For a chunk that is not one whole TMA box. Eight lanes store a row's 128 bytes.
template <typename T>
__device__ __forceinline__ void StoreRowByRow(const Batch& batch, const Task& task, int chunk,
                                              Stage<T>& stage) {
  constexpr int kRowsAtOnce = 4;
  const unsigned lane = NoHoist(Lane());
  const int rows = min(EndOfRank<T>(batch, task, lane / 8) - chunk * kTile, kTile);
  std::byte* to = OutputAt<T>(batch, task, chunk * kTile + lane / 8, lane % 8 * 8, 2);
#pragma unroll 1
  for (int row = lane / 8; row < rows; row += kRowsAtOnce) {
#pragma unroll
    for (int band = 0; band < T::kBands; ++band) {
      reinterpret_cast<uint4*>(to)[band * 8] = stage.values[band].At(row, lane % 8 * 8);
    }
    to += kRowsAtOnce / T::kRank * batch.op.record.output_bytes;
  }
  FenceAsync();
}

}  // namespace internal

// A scanning warpgroup calls this to leave a chunk's outputs in the stage.
__device__ __forceinline__ void StageOutput(DType dtype, const Accumulator& output, Panel& panel) {
  Operand packed;
  if (dtype == DType::kFp16) {
#pragma unroll
    for (int p = 0; p < kPairs; ++p) packed[p] = PackFp16(output.pairs[p]);
  } else {
    packed = Round(output);
  }
  StoreTransposed(packed, panel);
}

// The stage's loading warp calls this to store them. It returns once the stage may be overwritten.
template <typename T>
__device__ __forceinline__ void StoreStagedOutput(const Arguments& arguments, const Task& task,
                                                  int chunk, Stage<T>& stage) {
  if (!T::kScans || !T::kOutputs || T::kGates || arguments.batch.op.record.fp32_output) return;
  if (T::kRank > 1 || (chunk + 1) * kTile > task.tokens) {
    internal::StoreRowByRow(arguments.batch, task, chunk, stage);
  } else if (ElectLane()) {
#pragma unroll
    for (int band = 0; band < T::kBands; ++band) {
      cute::SM90_TMA_STORE::copy(&arguments.maps.outputs, &stage.values[band],
                                 task.first_row + band * kTile, RowOf<T>(task, chunk));
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();
  }
  __syncwarp();
}

// fp32 outputs do not fit the stage, so a scanning warpgroup stores them from its accumulators,
// where eight lanes hold 32 consecutive bytes of a token.
template <typename T>
__device__ __forceinline__ void StoreFp32Output(const Batch& batch, const Task& task, int chunk,
                                                int band, const Accumulator& output) {
  const unsigned thread = NoHoist(Thread());
  const int64_t stride = batch.op.record.output_bytes;
  const int64_t to_next_row = T::kRank == 1 ? stride : batch.op.slot.rows * sizeof(float);
  const int first = chunk * kTile + thread % 4 * 2;
  const int ends[] = {internal::EndOfRank<T>(batch, task, first),
                      internal::EndOfRank<T>(batch, task, first + 1)};
  std::byte* to = internal::OutputAt<T>(
      batch, task, first, band * kTile + thread / 32 * kBlock + thread % 32 / 4, sizeof(float));
#pragma unroll
  for (int p = 0; p < kPairs; p += 2, to += 8 / T::kRank * stride) {
    if (first + p * 4 < ends[0]) {
      reinterpret_cast<float*>(to)[0] = output.pairs[p].x;
      reinterpret_cast<float*>(to)[8] = output.pairs[p + 1].x;
    }
    if (first + p * 4 + 1 < ends[1]) {
      reinterpret_cast<float*>(to + to_next_row)[0] = output.pairs[p].y;
      reinterpret_cast<float*>(to + to_next_row)[8] = output.pairs[p + 1].y;
    }
  }
}

}  // namespace rondo::cuda::chunk
