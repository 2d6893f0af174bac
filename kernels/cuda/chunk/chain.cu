// Joins the spans of a split segment (split.h). A span takes a state S to S M + E, so from the
// summaries of all spans but the last this finds the state at which each one starts, in fp32.
//
// Work. Rows of S are independent: a block takes a few through all the spans. A thread takes one
// column and a quarter of the sum, and loads the next span's M while it works on this one's.
#include "kernels/cuda/chunk/launch.h"

namespace rondo::cuda::chunk {
namespace {

constexpr int kRows = 8;
constexpr int kParts = 4;
constexpr int kPartSize = kMaxKeyDim / kParts;
constexpr int kRowsOfThread = kRows / kParts;

// What a thread needs of one summary.
struct SummaryPart {
  float transition[kPartSize];    // From M.
  float response[kRowsOfThread];  // From E.
};

__global__ void __launch_bounds__(kMaxKeyDim* kParts) Chain(const Batch batch, const Split split) {
  __shared__ __align__(16) float state[kRows][kMaxKeyDim];
  __shared__ float sums[kParts][kRows][kMaxKeyDim];
  const int column = threadIdx.x;
  const int part = threadIdx.y;
  const int value_dim = batch.op.spec.value_dim;
  const int pitch = batch.op.slot.pitch;
  const bool is_padding = column >= pitch;
  const int head = blockIdx.x * kRows / value_dim;
  const int own_row = blockIdx.x * kRows + part * kRowsOfThread;

  const auto load = [&](int span) {
    const float* summary = SummaryOf(batch, split, span, head) + column;
    SummaryPart mine = {};
    if (is_padding) return mine;
#pragma unroll
    for (int i = 0; i < kPartSize; ++i) {
      mine.transition[i] = summary[(value_dim + part * kPartSize + i) * pitch];
    }
#pragma unroll
    for (int r = 0; r < kRowsOfThread; ++r)
      mine.response[r] = summary[(own_row % value_dim + r) * pitch];
    return mine;
  };
  const auto publish = [&](int span, int r, float value) {
    state[part * kRowsOfThread + r][column] = value;
    if (!is_padding) SpanStart(batch, span)[(own_row + r) * pitch + column] = value;
  };

  SummaryPart next = load(0);
  const Slot initial = batch.SegmentAt(0).read_slot;
  for (int r = 0; r < kRowsOfThread; ++r) {
    publish(0, r,
            initial == kNoSlot || is_padding
                ? 0
                : StateIn(batch.pool, initial)[(own_row + r) * pitch + column]);
  }
  for (int span = 1; span < split.spans; ++span) {
    const SummaryPart mine = next;
    if (span + 1 < split.spans) next = load(span);
    __syncthreads();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kPartSize; ++i)
        sum += state[r][part * kPartSize + i] * mine.transition[i];
      sums[part][r][column] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < kRowsOfThread; ++r) {
      float sum = mine.response[r];
#pragma unroll
      for (const auto& partial : sums) sum += partial[part * kRowsOfThread + r][column];
      publish(span, r, sum);
    }
  }
}

}  // namespace

cudaError_t LaunchChain(const Batch& batch, const Split& split, cudaStream_t stream) {
  Chain<<<batch.op.slot.rows / kRows, dim3(kMaxKeyDim, kParts), 0, stream>>>(batch, split);
  return cudaGetLastError();
}

}  // namespace rondo::cuda::chunk
