// `mamba1` with K = 16 and 16-bit inputs. selective_scan.cu has the recurrence.
//
// Work. Four lanes share a few rows, with four columns of each, in registers. Decode is bound by
// memory, so its warps work independently, with no barrier. Prefill is bound by instructions, eight
// for each element and step. It takes the tokens a tile at a time, and each thread prepares and
// finishes four neighbouring rows of two tokens, with vector loads and stores.
//
// To prepare a row is to find its step size and update, and to finish it is to write its output.
//
// Precision. fp32. The two kernels must give the same bits, since either may run the short last
// slice of a long append.
#include <cuda_pipeline_primitives.h>

#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/published_shapes.h"
#include "kernels/cuda/selective_step.cuh"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kKeyDim = 16;
constexpr int kRowLanes = kKeyDim / kFloatsPerVector;
constexpr int kDecodeRows = kThreads;  // In each block.
constexpr int kPrefillRows = 64;
constexpr int kTileTokens = 16;

template <typename Element>
__device__ __forceinline__ Quad Widen(uint2 bits) {
  return MakeStrip<4>([&](int i) {
    // The library's conversion takes two instructions for the upper half of a word.
    if (std::is_same_v<Element, __nv_bfloat16> && i % 2 == 1)
      return __uint_as_float((i == 1 ? bits.x : bits.y) & 0xffff0000U);
    return static_cast<float>(reinterpret_cast<const Element*>(&bits)[i]);
  });
}

__device__ __forceinline__ int KeyHead(const OperatorSpec& spec) {
  return spec.key_heads == 1 ? 0 : blockIdx.z / spec.heads_per_key_head();
}

// A thread's part of the state: four columns of each of `Rows` rows, which are `Spacing` apart. A
// grid has segments along x, then the bands of a head, then heads.
template <int Rows, int Spacing>
class RowQuads {
 public:
  __device__ RowQuads(const Batch& batch, const Segment& segment, int head, int row, int quad)
      : batch_(batch),
        op_(batch.op),
        segment_(segment),
        head_(head),
        row_(row),
        quad_(quad),
        offset_((head * op_.spec.value_dim + row) * kKeyDim + quad * kFloatsPerVector) {}

  // Loads the rates and the base state, and replays the journal.
  __device__ void Load() {
#pragma unroll
    for (int r = 0; r < Rows; ++r) rates_[r] = LoadQuad(op_.rate + Offset(r));
    if (segment_.read_slot != kNoSlot) {
      const float* base_state = StateIn(batch_.pool, segment_.read_slot);
#pragma unroll
      for (int r = 0; r < Rows; ++r) state_[r] = LoadQuad(base_state + Offset(r));
    }
#pragma unroll
    for (Quad& rates : rates_) rates = MakeStrip<4>([&](int c) { return -kLog2E * rates[c]; });

#pragma unroll 1
    for (int entry = 0; entry < segment_.journal_length; ++entry) {
      const Entry from = EntryIn(segment_.read_slot, entry);
      const Quad key = LoadQuad(from.key + quad_ * kFloatsPerVector);
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        Step(r, from.sizes[row_ + r * Spacing], key, from.updates[row_ + r * Spacing]);
      }
    }
  }

  __device__ void Store() const {
    float* base_state = StateIn(batch_.pool, segment_.write_slot);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      *reinterpret_cast<float4*>(base_state + Offset(r)) = ToFloat4(state_[r]);
    }
  }

  __device__ void Step(int r, float size, const Quad& key, float update) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      state_[r][c] = StepElement(state_[r][c], rates_[r][c], size, key[c], update);
    }
  }

  __device__ float Multiply(int r, const Quad& query) const {
    float sum = __fmul_rn(state_[r][0], query[0]);
#pragma unroll
    for (int c = 1; c < 4; ++c) sum = __fmaf_rn(state_[r][c], query[c], sum);
    return sum;
  }

  // A journal entry of the whole head.
  struct Entry {
    float* key;
    float* sizes;
    float* updates;
  };

  __device__ Entry EntryIn(Slot slot, int entry) const {
    const SlotLayout& layout = op_.slot;
    const int place = (segment_.journal_start + entry) & (layout.ring - 1);
    const int keys_before = (KeyHead(op_.spec) * layout.ring + place) * kKeyDim;
    const int rows_before = (head_ * layout.ring + place) * op_.spec.value_dim;
    float* floats = StateIn(batch_.pool, slot);
    return {floats + layout.keys + keys_before, floats + layout.decays + rows_before,
            floats + layout.updates + rows_before};
  }

 private:
  __device__ int Offset(int r) const { return offset_ + r * Spacing * kKeyDim; }

  const Batch& batch_;
  const OperatorView& op_;
  const Segment segment_;
  const int head_;
  const int row_;  // The first, within the head.
  const int quad_;
  const int offset_;
  Quad state_[Rows] = {};
  Quad rates_[Rows];  // -A, in base 2.
};

// The four lanes that share four rows each prepare and finish one of them.
template <typename Element>
__global__ void __launch_bounds__(kThreads, 7) Decode(const __grid_constant__ Batch batch) {
  constexpr int kSpacing = 32 / kRowLanes;
  const OperatorView& op = batch.op;
  const RecordLayout& layout = op.record;
  const Segment segment = batch.SegmentAt(blockIdx.x);
  const int head = blockIdx.z;
  const int quad = threadIdx.x % kRowLanes;
  const int first_row =
      blockIdx.y * kDecodeRows + threadIdx.x / 32 * 32 + threadIdx.x % 32 / kRowLanes;
  const int row = first_row + quad * kSpacing;
  const int channel = head * op.spec.value_dim + row;
  const int key_quad = KeyHead(op.spec) * kRowLanes + quad;

  struct Inputs {
    Element x;
    Element dt;
    uint2 key;
    uint2 query;
  } next;
  const auto fetch = [&](int token) {
    if (token >= segment.num_tokens) return;
    const std::byte* record = batch.input + (segment.first_token + token) * layout.input_bytes;
    next = {reinterpret_cast<const Element*>(record + layout.value)[channel],
            reinterpret_cast<const Element*>(record + layout.gate)[channel],
            reinterpret_cast<const uint2*>(record + layout.key)[key_quad],
            reinterpret_cast<const uint2*>(record + layout.query)[key_quad]};
  };

  const float bias = op.dt_bias[channel];
  const float skip = op.d[channel];
  if (!batch.overlaps) fetch(0);
  RowQuads<kRowLanes, kSpacing> rows(batch, segment, head, first_row, quad);
  rows.Load();
  if (segment.persist == Persist::kStateThenEntries) rows.Store();
  if (batch.overlaps) {
    AwaitPredecessor();
    fetch(0);
  }

#pragma unroll 1
  for (int token = 0; token < segment.num_tokens; ++token) {
    const auto x = static_cast<float>(next.x);
    const float size = RowStepSize(op.spec, static_cast<float>(next.dt) + bias);
    const float update = __fmul_rn(size, x);
    const Quad key = Widen<Element>(next.key);
    const Quad query = Widen<Element>(next.query);
    fetch(token + 1);
    if (segment.persist != Persist::kState) {
      const auto entry = rows.EntryIn(segment.write_slot, segment.journal_length + token);
      entry.sizes[row] = size;
      entry.updates[row] = update;
      // Value heads that share a key all write it.
      if (first_row == 0) reinterpret_cast<float4*>(entry.key)[quad] = ToFloat4(key);
    }

    float mine = 0;
#pragma unroll
    for (int r = 0; r < kRowLanes; ++r) {
      rows.Step(r, __shfl_sync(~0U, size, r, kRowLanes), key,
                __shfl_sync(~0U, update, r, kRowLanes));
      float sum = rows.Multiply(r, query);
      sum += __shfl_xor_sync(~0U, sum, 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
      if (r == quad) mine = sum;
    }
    const float output = RowOutput(op.spec, mine, skip, x);
    std::byte* outputs = batch.output + (segment.first_token + token) * layout.output_bytes;
    if (layout.fp32_output) {
      reinterpret_cast<float*>(outputs)[channel] = output;
    } else {
      reinterpret_cast<Element*>(outputs)[channel] = Element(output);
    }
  }
  if (segment.persist == Persist::kState) rows.Store();
}

constexpr int kRowQuads = kPrefillRows / 4;
constexpr int kShare = kTileTokens * kRowQuads / kThreads;  // Tokens that a thread prepares.

// A thread's share of a tile, as loaded.
struct Inputs {
  uint2 x[kShare];
  uint2 dt[kShare];
  uint2 key_or_query;
};

struct alignas(16) Tile {
  // The next tile's inputs. If they were loaded to registers, they would share a scoreboard with
  // this tile's exponentials, which would then wait for them.
  Inputs inputs[kThreads];
  // Padded, so that the lanes of a row write to different banks.
  float sums[kTileTokens][kRowLanes][kPrefillRows + 8];
  float4 steps[kTileTokens][kPrefillRows / 2];  // The sizes of two rows, and then their updates.
  float4 vectors[kTileTokens][2][kRowLanes];    // The key and the query.
};

template <typename Element>
class Band {
 public:
  __device__ Band(const Batch& batch, Tile& tile)
      : batch_(batch),
        op_(batch.op),
        tile_(tile),
        segment_(batch.SegmentAt(blockIdx.x)),
        channel_(blockIdx.z * op_.spec.value_dim + blockIdx.y * kPrefillRows + PreparedRow()),
        key_column_(KeyHead(op_.spec) * kKeyDim + threadIdx.x % kRowLanes * 4),
        rows_(batch, segment_, blockIdx.z, blockIdx.y * kPrefillRows + 2 * HeldPair(), HeldQuad()) {
  }

  __device__ void Advance() {
    const Quad biases = LoadQuad(op_.dt_bias + channel_);
    const Quad skips = LoadQuad(op_.d + channel_);
    rows_.Load();
    if (batch_.overlaps) AwaitPredecessor();
    Fetch(0);
#pragma unroll 1
    for (int first = 0; first < segment_.num_tokens; first += kTileTokens) {
      __pipeline_wait_prior(0);
      const Inputs inputs = tile_.inputs[threadIdx.x];
      StageTile(inputs, biases);
      __syncthreads();
      Fetch(first + kTileTokens);
      const int count = segment_.num_tokens - first;
      if (count >= kTileTokens) {
        TakeSteps<kTileTokens>(0);
      } else {
#pragma unroll 1
        for (int token = 0; token < count; ++token) TakeSteps<1>(token);
      }
      __syncthreads();
      WriteOutputs(first, inputs, skips);
    }
    rows_.Store();
  }

 private:
  static_assert(kTileTokens * 2 * kRowLanes == kThreads &&
                kPrefillRows / 2 * kRowLanes == kThreads);

  // The columns and the pair of rows whose state the thread holds. Neighbouring lanes read the same
  // key, and lanes two apart the same steps.
  static __device__ int HeldQuad() { return threadIdx.x / 2 % kRowLanes; }
  static __device__ int HeldPair() { return threadIdx.x / (2 * kRowLanes) * 2 + threadIdx.x % 2; }

  static __device__ int PreparedRow() { return threadIdx.x % kRowQuads * 4; }
  static __device__ int PreparedToken(int i) { return (i * kThreads + threadIdx.x) / kRowQuads; }

  // With unsigned 32-bit factors, this is one instruction.
  template <typename Byte>
  __device__ Byte* RecordOf(Byte* records, uint32_t record_bytes, int token) const {
    return records + uint64_t{record_bytes} * static_cast<uint32_t>(segment_.first_token + token);
  }

  // To spare branches, a tile that is not full is filled with copies of the last token.
  __device__ void Fetch(int first) {
    if (first >= segment_.num_tokens) return;
    const RecordLayout& layout = op_.record;
    const auto copy = [&](uint2& to, int token, int64_t tensor, int index) {
      const std::byte* record =
          RecordOf(batch_.input, layout.input_bytes, min(first + token, segment_.num_tokens - 1));
      __pipeline_memcpy_async(&to, record + static_cast<uint32_t>(tensor + index * sizeof(Element)),
                              sizeof(to));
    };
    Inputs& inputs = tile_.inputs[threadIdx.x];
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      copy(inputs.x[i], PreparedToken(i), layout.value, channel_);
      copy(inputs.dt[i], PreparedToken(i), layout.gate, channel_);
    }
    copy(inputs.key_or_query, threadIdx.x / (2 * kRowLanes),
         threadIdx.x / kRowLanes % 2 == 0 ? layout.key : layout.query, key_column_);
    __pipeline_commit();
  }

  __device__ void StageTile(const Inputs& inputs, const Quad& biases) {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const Quad x = Widen<Element>(inputs.x[i]);
      const Quad dt = Widen<Element>(inputs.dt[i]);
      const Quad sizes =
          MakeStrip<4>([&](int r) { return RowStepSize(op_.spec, dt[r] + biases[r]); });
#pragma unroll
      for (int r = 0; r < 4; r += 2) {
        tile_.steps[PreparedToken(i)][(PreparedRow() + r) / 2] = {
            sizes[r], sizes[r + 1], __fmul_rn(sizes[r], x[r]), __fmul_rn(sizes[r + 1], x[r + 1])};
      }
    }
    reinterpret_cast<float4*>(tile_.vectors)[threadIdx.x] =
        ToFloat4(Widen<Element>(inputs.key_or_query));
  }

  // The sums are stored last, since the compiler would not move a later step's loads above a store.
  template <int Count>
  __device__ void TakeSteps(int first) {
    float2 sums[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float4 steps = tile_.steps[first + i][HeldPair()];
      const Quad key = LoadQuad(&tile_.vectors[first + i][0][HeldQuad()].x);
      const Quad query = LoadQuad(&tile_.vectors[first + i][1][HeldQuad()].x);
      rows_.Step(0, steps.x, key, steps.z);
      rows_.Step(1, steps.y, key, steps.w);
      sums[i] = {rows_.Multiply(0, query), rows_.Multiply(1, query)};
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      reinterpret_cast<float2*>(tile_.sums[first + i][HeldQuad()])[HeldPair()] = sums[i];
    }
  }

  __device__ void WriteOutputs(int first, const Inputs& inputs, const Quad& skips) const {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int token = first + PreparedToken(i);
      if (token >= segment_.num_tokens) break;
      Quad parts[kRowLanes];
#pragma unroll
      for (int quad = 0; quad < kRowLanes; ++quad) {
        parts[quad] = LoadQuad(tile_.sums[PreparedToken(i)][quad] + PreparedRow());
      }
      const Quad x = Widen<Element>(inputs.x[i]);
      const Quad outputs = MakeStrip<4>([&](int r) {
        const float sum = (parts[0][r] + parts[1][r]) + (parts[2][r] + parts[3][r]);
        return RowOutput(op_.spec, sum, skips[r], x[r]);
      });
      std::byte* record = RecordOf(batch_.output, op_.record.output_bytes, token);
      if (op_.record.fp32_output) {
        *reinterpret_cast<float4*>(record + channel_ * sizeof(float)) = ToFloat4(outputs);
      } else {
        uint2 bits;
#pragma unroll
        for (int r = 0; r < 4; ++r) reinterpret_cast<Element*>(&bits)[r] = Element(outputs[r]);
        *reinterpret_cast<uint2*>(record + channel_ * sizeof(Element)) = bits;
      }
    }
  }

  const Batch& batch_;
  const OperatorView& op_;
  Tile& tile_;
  const Segment segment_;
  const int channel_;     // The first row that the thread prepares, among those of all heads.
  const int key_column_;  // The first column of the key or query that the thread copies.
  RowQuads<2, 1> rows_;
};

template <typename Element>
__global__ void __launch_bounds__(kThreads, 5) Prefill(const __grid_constant__ Batch batch) {
  __shared__ Tile tile;
  Band<Element>(batch, tile).Advance();
}

// Segments vary fastest, so that the blocks on a multiprocessor find their rates in its cache.
template <typename Element>
cudaError_t Launch(const Batch& batch, cudaStream_t stream) {
  const OperatorSpec& spec = batch.op.spec;
  const bool prefill = batch.longest_segment > kMaxDecodeTokens;
  const int bands = spec.value_dim / (prefill ? kPrefillRows : kDecodeRows);
  return LaunchKernel(prefill ? Prefill<Element> : Decode<Element>,
                      {.grid = dim3(batch.num_segments, bands, spec.value_heads),
                       .block = kThreads,
                       .stream = stream,
                       .overlaps = batch.overlaps},
                      batch);
}

}  // namespace

bool IsPublishedMamba1(const OperatorSpec& spec) {
  return HasElementDecay(spec.family) && spec.dtype != DType::kFp32 && spec.key_dim == kKeyDim &&
         spec.value_dim % kDecodeRows == 0;
}

cudaError_t LaunchMamba1(const Batch& batch, cudaStream_t stream) {
  return batch.op.spec.dtype == DType::kBf16 ? Launch<__nv_bfloat16>(batch, stream)
                                             : Launch<__half>(batch, stream);
}

}  // namespace rondo::cuda
