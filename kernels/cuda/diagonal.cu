// The `diagonal` family, in decode and prefill. The state c, the inputs g and m, and the output
// each have `width` channels. A step is c = (1 - g) * c + g * m, and its output is the new c.
//
// Work. A block is one warp, with a channel in each lane. A step is a single dependent FMA, far
// quicker than memory can supply its inputs, so time is never split: the warp only keeps enough
// asynchronous copies in flight. There is one pass, no workspace, and the bits do not depend on how
// the tokens were cut.
//
// Precision. fp32.
#include <cuda_pipeline_primitives.h>

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kChannels = 32;
constexpr int kStages = 4;
constexpr int kStageTokens = 16;

template <DType Type>
struct alignas(16) Token {
  using Bits = std::conditional_t<Type == DType::kFp32, uint32_t, uint16_t>;
  Bits g[kChannels];
  Bits m[kChannels];
};

// Starts copying a stage's tokens, in pieces of 16 bytes. A piece may run past the width, into the
// record's padding.
template <DType Type>
__device__ void FetchStage(const Batch& batch, const Segment& segment, int first_channel,
                           int first_token, Token<Type>* stage) {
  constexpr int kPieces = sizeof(Token<Type>) / 16;
  const RecordLayout& layout = batch.op.record;
  const int piece = threadIdx.x % kPieces;
  const int channel = first_channel + piece % (kPieces / 2) * (16 / SizeOf(Type));
  const std::byte* from = batch.input + (segment.first_token + first_token) * layout.input_bytes +
                          (piece < kPieces / 2 ? layout.gate : layout.value) +
                          channel * SizeOf(Type);
  const int count = channel < batch.op.spec.width ? segment.num_tokens - first_token : 0;
#pragma unroll
  for (int i = 0; i < kStageTokens; i += kChannels / kPieces) {
    const int token = i + threadIdx.x / kPieces;
    if (token < count) {
      __pipeline_memcpy_async(reinterpret_cast<uint4*>(stage + token) + piece,
                              from + token * layout.input_bytes, 16);
    }
  }
  __pipeline_commit();
}

template <DType Type>
__global__ void __launch_bounds__(kChannels) Diagonal(const __grid_constant__ Batch batch) {
  extern __shared__ __align__(16) std::byte memory[];
  const OperatorView& op = batch.op;
  const int bands = CeilDiv(op.spec.width, kChannels);
  const Segment segment = batch.SegmentAt(blockIdx.x / bands);
  const int first_channel = blockIdx.x % bands * kChannels;
  const int channel = first_channel + threadIdx.x;
  const bool exists = channel < op.spec.width;

  const auto stage_of = [&](int token) {
    return reinterpret_cast<Token<Type>*>(memory) + token % (kStages * kStageTokens);
  };
  const auto fetch = [&](int token) {
    FetchStage(batch, segment, first_channel, token, stage_of(token));
  };
  const auto base_state = [&](Slot slot) -> float& { return StateIn(batch.pool, slot)[channel]; };
  // A journal entry is a whole state, so the last one is all that a replay needs.
  const auto entry = [&](Slot slot, int index) -> float& {
    const int64_t place = (segment.journal_start + index) & (op.slot.ring - 1);
    return StateIn(batch.pool, slot)[op.slot.updates + place * op.spec.width + channel];
  };

  if (batch.overlaps) AdmitSuccessor();
  float c = 0;
  if (exists && segment.read_slot != kNoSlot) {
    c = segment.journal_length > 0 ? entry(segment.read_slot, segment.journal_length - 1)
                                   : base_state(segment.read_slot);
  }
  if (batch.overlaps) AwaitResults();
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) fetch(stage * kStageTokens);
  if (exists && segment.persist == Persist::kStateThenEntries) base_state(segment.write_slot) = c;

  std::byte* output = batch.output + segment.first_token * op.record.output_bytes;
  const auto step = [&](uint32_t g_bits, uint32_t m_bits) {
    const float g = ToFloat(Type, g_bits);
    c = __fmaf_rn(1 - g, c, __fmul_rn(g, ToFloat(Type, m_bits)));
    StoreFloat(Type, c, output, channel);
    output += op.record.output_bytes;
  };
  for (int first = 0; first < segment.num_tokens; first += kStageTokens) {
    __pipeline_wait_prior(kStages - 1);
    __syncwarp();
    const Token<Type>* tokens = stage_of(first);
    const int count = exists ? segment.num_tokens - first : 0;
    if (count >= kStageTokens) {
      // Read ahead, since the compiler cannot move a load past the store of an output.
      uint32_t g[kStageTokens];
      uint32_t m[kStageTokens];
#pragma unroll
      for (int t = 0; t < kStageTokens; ++t) {
        g[t] = tokens[t].g[threadIdx.x];
        m[t] = tokens[t].m[threadIdx.x];
      }
#pragma unroll
      for (int t = 0; t < kStageTokens; ++t) step(g[t], m[t]);
    } else {
      static_assert(kMaxDecodeTokens < kStageTokens, "only this loop records entries");
      for (int t = 0; t < count; ++t) {
        step(tokens[t].g[threadIdx.x], tokens[t].m[threadIdx.x]);
        if (segment.persist != Persist::kState) {
          entry(segment.write_slot, segment.journal_length + t) = c;
        }
      }
    }
    __syncwarp();
    fetch(first + kStages * kStageTokens);
  }
  if (exists && segment.persist == Persist::kState) base_state(segment.write_slot) = c;
}

template <DType Type>
cudaError_t Launch(const Batch& batch, cudaStream_t stream) {
  const int blocks = batch.num_segments * CeilDiv(batch.op.spec.width, kChannels);
  const int staged_tokens = std::min(batch.longest_segment, kStages * kStageTokens);
  return LaunchKernel(Diagonal<Type>,
                      {.grid = dim3(blocks),
                       .block = kChannels,
                       .shared_bytes = staged_tokens * sizeof(Token<Type>),
                       .stream = stream,
                       .overlaps = batch.overlaps},
                      batch);
}

}  // namespace

cudaError_t LaunchDiagonal(const Batch& batch, cudaStream_t stream) {
  if (batch.op.spec.dtype == DType::kBf16) return Launch<DType::kBf16>(batch, stream);
  if (batch.op.spec.dtype == DType::kFp16) return Launch<DType::kFp16>(batch, stream);
  return Launch<DType::kFp32>(batch, stream);
}

}  // namespace rondo::cuda
