// Mamba-1's selective scan of any shape, in decode and prefill. The shape of published models has
// quicker kernels, in mamba1.cu.
//
// Recurrence, for each row s of the state, with its step size d and its rates A along the row:
//
//   s = s * exp(-A d) + (d x) B      output = s . C + D x
//
// Work. A block holds a band of one key head's rows in registers, a few lanes to a row, and takes
// the tokens a tile at a time. Each thread prepares a few of the tile's step sizes, all run the
// tile, and each then finishes the outputs whose step sizes it prepared. Every element needs an
// exponential of its own at every step, so arithmetic sets the pace of a prefill. Tokens are taken
// in order, so the bits do not depend on how they were sliced.
//
// Precision. fp32. The order of a row's sum depends on key_dim alone.
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/published_shapes.h"
#include "kernels/cuda/selective_step.cuh"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 128;

// `RowLanes` threads share `Rows` rows, with `Quads` float4s of each. `InputBytes` is the size of
// an input's elements, or 0 if that is known only at run time.
template <int RowLanes, int Quads, int Rows, int Tokens, int InputBytes>
struct Tiling {
  static constexpr int kRowLanes = RowLanes;
  static constexpr int kQuads = Quads;
  static constexpr int kRows = Rows;
  static constexpr int kTokens = Tokens;  // In each tile.
  static constexpr int kInputBytes = InputBytes;
  static constexpr int kColumns = RowLanes * Quads * 4;
  static constexpr int kBandRows = kThreads / RowLanes * Rows;
  static constexpr int kResidentBlocks = Quads > 1 ? 3 : 6;
  // A thread prepares this many of a tile's [token, row] and [token, column] pairs.
  static constexpr int kRowShare = CeilDiv(Tokens * kBandRows, kThreads);
  static constexpr int kColumnShare = CeilDiv(Tokens * kColumns, kThreads);
  static_assert(kThreads % kBandRows == 0, "a thread prepares the same row of every token");
};

template <int InputBytes>
using DecodeTiling = Tiling<4, 1, 4, 1, InputBytes>;
template <int InputBytes>
using PrefillTiling = Tiling<4, 1, 1, 16, InputBytes>;
using WideTiling = Tiling<32, 4, 1, 1, 0>;  // For a key_dim beyond that of published models.
static_assert(WideTiling::kColumns == kMaxHeadDim);

struct alignas(8) RowStep {
  float size;
  float update;
};

// Rows and columns past the state's hold zeros.
template <typename T>
struct alignas(16) Tile {
  float keys[T::kTokens][T::kColumns];
  float queries[T::kTokens][T::kColumns];
  float sums[T::kTokens][T::kBandRows][T::kRowLanes];
  RowStep steps[T::kTokens][T::kBandRows];
};

// A thread's share of a tile, as loaded.
template <typename T>
struct Inputs {
  uint32_t x[T::kRowShare];
  uint32_t dt[T::kRowShare];
  uint32_t key[T::kColumnShare];
  uint32_t query[T::kColumnShare];
};

template <typename T>
class Band {
 public:
  __device__ Band(const Batch& batch, int key_head_rows, Tile<T>& tile)
      : batch_(batch),
        op_(batch.op),
        tile_(tile),
        segment_(batch.SegmentAt(blockIdx.x)),
        first_row_(blockIdx.z * key_head_rows + blockIdx.y * T::kBandRows),
        rows_(min(T::kBandRows, key_head_rows - static_cast<int>(blockIdx.y) * T::kBandRows)) {}

  __device__ void Advance() {
    // Loads return in order. The inputs go first, since they need arithmetic before they are used.
    Inputs<T> next = {};
    if (!batch_.overlaps) next = Fetch(0);
    const float bias = op_.dt_bias[PreparedRow()];
    const float skip = op_.d[PreparedRow()];
    LoadRatesAndBaseState();
#pragma unroll 1
    for (int first = 0; first < segment_.journal_length; first += T::kTokens) {
      const int count = min(T::kTokens, segment_.journal_length - first);
      StageEntries(first, count);
      RunTile<false>(count);
    }
    if (segment_.persist == Persist::kStateThenEntries) StoreBaseState();

    if (batch_.overlaps) {
      AwaitPredecessor();
      next = Fetch(0);
    }
#pragma unroll 1
    for (int first = 0; first < segment_.num_tokens; first += T::kTokens) {
      const Inputs<T> inputs = next;
      StageTokens(first, inputs, bias);
      next = Fetch(first + T::kTokens);
      RunTile<true>(TokensFrom(first));
      WriteOutputs(first, inputs, skip);
    }
    if (segment_.persist == Persist::kState) StoreBaseState();
  }

 private:
  using RowPart = float[T::kQuads * 4];

  // The thread's r-th row within the band, and the first column of one of its quads.
  static __device__ int Row(int r) {
    return r * (kThreads / T::kRowLanes) + threadIdx.x / T::kRowLanes;
  }
  static __device__ int Column(int quad) {
    return (quad * T::kRowLanes + threadIdx.x % T::kRowLanes) * 4;
  }

  // The row whose step sizes and outputs the thread computes, among those of all heads. Threads
  // past the band's end repeat its last row.
  __device__ int PreparedRow() const {
    return first_row_ + min(static_cast<int>(threadIdx.x % T::kBandRows), rows_ - 1);
  }

  __device__ DType Type() const {
    if (T::kInputBytes == 0) return op_.spec.dtype;
    if (T::kInputBytes == 4) return DType::kFp32;
    return Assume16Bit(op_.spec.dtype);
  }

  __device__ int TokensFrom(int first) const {
    return min(T::kTokens, segment_.num_tokens - first);
  }

  // These call visit(index in the thread's share, token, row or column), for `count` tokens.
  template <int Width, int Share, typename Visit>
  static __device__ void ForShare(int count, Visit visit) {
#pragma unroll
    for (int i = 0; i < Share; ++i) {
      const unsigned pair = i * kThreads + threadIdx.x % kThreads;
      const int token = pair / Width;
      if (token < count) visit(i, token, pair % Width);
    }
  }
  static __device__ void ForRowShare(int count, auto visit) {
    ForShare<T::kBandRows, T::kRowShare>(count, visit);
  }
  static __device__ void ForColumnShare(int count, auto visit) {
    ForShare<T::kColumns, T::kColumnShare>(count, visit);
  }

  // Calls visit(r, first column in registers, offset in the state) for each quad that exists.
  __device__ void ForEachQuad(auto visit) const {
#pragma unroll
    for (int r = 0; r < T::kRows; ++r) {
#pragma unroll
      for (int quad = 0; quad < T::kQuads; ++quad) {
        if (Row(r) < rows_ && Column(quad) < op_.slot.pitch) {
          visit(r, quad * 4, (first_row_ + Row(r)) * op_.slot.pitch + Column(quad));
        }
      }
    }
  }

  static __device__ void ReadQuad(const float* from, float* to, float scale = 1) {
    const float4 quad = *reinterpret_cast<const float4*>(from);
    to[0] = scale * quad.x;
    to[1] = scale * quad.y;
    to[2] = scale * quad.z;
    to[3] = scale * quad.w;
  }

  __device__ void LoadRatesAndBaseState() {
    if (segment_.read_slot != kNoSlot) {
      const float* base_state = StateIn(batch_.pool, segment_.read_slot);
      ForEachQuad([&](int r, int c, int at) { ReadQuad(base_state + at, state_[r] + c); });
    }
    ForEachQuad([&](int r, int c, int at) { ReadQuad(op_.rate + at, rates_[r] + c, -kLog2E); });
  }

  __device__ void StoreBaseState() const {
    float* base_state = StateIn(batch_.pool, segment_.write_slot);
    ForEachQuad([&](int r, int c, int at) {
      const float* s = state_[r] + c;
      *reinterpret_cast<float4*>(base_state + at) = {s[0], s[1], s[2], s[3]};
    });
  }

  // The parts of a journal entry in a slot. `part` is SlotLayout::decays or SlotLayout::updates.
  __device__ int RingIndex(int entry) const {
    return (segment_.journal_start + entry) & (op_.slot.ring - 1);
  }
  __device__ float* EntryKey(Slot slot, int entry) const {
    return StateIn(batch_.pool, slot) + op_.slot.keys +
           (blockIdx.z * op_.slot.ring + RingIndex(entry)) * op_.slot.pitch;
  }
  __device__ float& EntryValue(Slot slot, int64_t part, int entry, int row) const {
    const int head = (first_row_ + row) / op_.spec.value_dim;
    const int skipped = (head * (op_.slot.ring - 1) + RingIndex(entry)) * op_.spec.value_dim;
    return StateIn(batch_.pool, slot)[part + skipped + first_row_ + row];
  }

  __device__ void StageEntries(int first, int count) {
    const Slot slot = segment_.read_slot;
    ForRowShare(count, [&](int /*i*/, int entry, int row) {
      tile_.steps[entry][row] =
          row < rows_ ? RowStep{EntryValue(slot, op_.slot.decays, first + entry, row),
                                EntryValue(slot, op_.slot.updates, first + entry, row)}
                      : RowStep{};
    });
    ForColumnShare(count, [&](int /*i*/, int entry, int column) {
      tile_.keys[entry][column] =
          column < op_.slot.pitch ? EntryKey(slot, first + entry)[column] : 0;
      tile_.queries[entry][column] = 0;
    });
  }

  // To spare branches, a tile that is not full is filled with copies of its last token.
  __device__ Inputs<T> Fetch(int first) const {
    Inputs<T> inputs = {};
    const int last = TokensFrom(first) - 1;
    if (last < 0) return inputs;
    const RecordLayout& layout = op_.record;
    const std::byte* records = batch_.input + (segment_.first_token + first) * layout.input_bytes;
    const auto load = [&](int token, int64_t tensor, int index) {
      const std::byte* element = records + tensor + index * SizeOf(Type());
      return LoadBits(
          Type(), element + int64_t{min(token, last)} * static_cast<int>(layout.input_bytes), 0);
    };
    ForRowShare(T::kTokens, [&](int i, int token, int /*row*/) {
      inputs.x[i] = load(token, layout.value, PreparedRow());
      inputs.dt[i] = load(token, layout.gate, PreparedRow());
    });
    ForColumnShare(T::kTokens, [&](int i, int token, int column) {
      if (column >= op_.spec.key_dim) return;
      inputs.key[i] = load(token, layout.key, blockIdx.z * op_.spec.key_dim + column);
      inputs.query[i] = load(token, layout.query, blockIdx.z * op_.spec.key_dim + column);
    });
    return inputs;
  }

  // Puts the tokens' steps in the tile, and writes their journal entries if the segment keeps them.
  __device__ void StageTokens(int first, const Inputs<T>& inputs, float bias) {
    ForRowShare(T::kTokens, [&](int i, int token, int row) {
      const float size = RowStepSize(op_.spec, ToFloat(Type(), inputs.dt[i]) + bias);
      tile_.steps[token][row] = {size, __fmul_rn(size, ToFloat(Type(), inputs.x[i]))};
    });
    ForColumnShare(T::kTokens, [&](int i, int token, int column) {
      tile_.keys[token][column] = ToFloat(Type(), inputs.key[i]);
      tile_.queries[token][column] = ToFloat(Type(), inputs.query[i]);
    });
    if (segment_.persist != Persist::kState) RecordEntries(first);
  }

  // Writes journal entries. Each thread reads only its own share of the tile, so no barrier is
  // needed.
  __device__ void RecordEntries(int first) const {
    const Slot slot = segment_.write_slot;
    const int first_entry = segment_.journal_length + first;
    ForRowShare(TokensFrom(first), [&](int /*i*/, int token, int row) {
      if (row >= rows_) return;
      EntryValue(slot, op_.slot.decays, first_entry + token, row) = tile_.steps[token][row].size;
      EntryValue(slot, op_.slot.updates, first_entry + token, row) = tile_.steps[token][row].update;
    });
    ForColumnShare(blockIdx.y == 0 ? TokensFrom(first) : 0, [&](int /*i*/, int token, int column) {
      if (column < op_.slot.pitch)
        EntryKey(slot, first_entry + token)[column] = tile_.keys[token][column];
    });
  }

  template <bool Unrolled>
  __device__ void RunTile(int count) {
    __syncthreads();
    if (T::kTokens == 1 || (Unrolled && count == T::kTokens)) {
      constexpr int kGroup = T::kTokens == 1 ? 1 : 4;
#pragma unroll
      for (int token = 0; token < T::kTokens; token += kGroup) TakeSteps<kGroup>(token);
    } else {
#pragma unroll 1
      for (int token = 0; token < count; ++token) TakeSteps<1>(token);
    }
    __syncthreads();
  }

  // The sums are stored last, since the compiler would not move a later step's loads above a store.
  template <int Count>
  __device__ void TakeSteps(int first) {
    float sums[Count][T::kRows] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) TakeStep(first + i, sums[i]);
#pragma unroll
    for (int i = 0; i < Count * T::kRows; ++i) {
      const int r = i % T::kRows;
      tile_.sums[first + i / T::kRows][Row(r)][threadIdx.x % T::kRowLanes] = sums[i / T::kRows][r];
    }
  }

  __device__ void TakeStep(int token, float (&sums)[T::kRows]) {
    RowPart key;
    RowPart query;
#pragma unroll
    for (int quad = 0; quad < T::kQuads; ++quad) {
      ReadQuad(tile_.keys[token] + Column(quad), key + quad * 4);
      ReadQuad(tile_.queries[token] + Column(quad), query + quad * 4);
    }
#pragma unroll
    for (int r = 0; r < T::kRows; ++r) {
      const RowStep step = tile_.steps[token][Row(r)];
#pragma unroll
      for (int c = 0; c < T::kQuads * 4; ++c) {
        state_[r][c] = StepElement(state_[r][c], rates_[r][c], step.size, key[c], step.update);
        sums[r] = __fmaf_rn(state_[r][c], query[c], sums[r]);
      }
    }
  }

  __device__ void WriteOutputs(int first, const Inputs<T>& inputs, float skip) const {
    const DType dtype = op_.record.fp32_output ? DType::kFp32 : Type();
    const int stride = static_cast<int>(op_.record.output_bytes);
    std::byte* outputs = batch_.output + int64_t{segment_.first_token + first} * stride +
                         PreparedRow() * SizeOf(dtype);
    const int count = threadIdx.x % T::kBandRows < rows_ ? TokensFrom(first) : 0;
    ForRowShare(count, [&](int i, int token, int row) {
      float sum = 0;
#pragma unroll
      for (int lane = 0; lane < T::kRowLanes; lane += 4) {
        float parts[4];
        ReadQuad(tile_.sums[token][row] + lane, parts);
        sum += (parts[0] + parts[1]) + (parts[2] + parts[3]);
      }
      const float x = ToFloat(Type(), inputs.x[i]);
      StoreFloat(dtype, RowOutput(op_.spec, sum, skip, x), outputs + int64_t{token} * stride, 0);
    });
  }

  const Batch& batch_;
  const OperatorView& op_;
  Tile<T>& tile_;
  const Segment segment_;
  const int first_row_;  // Among the rows of all heads.
  const int rows_;
  RowPart state_[T::kRows] = {};
  RowPart rates_[T::kRows] = {};  // -A, in base 2.
};

template <typename T>
__global__ void __launch_bounds__(kThreads, T::kResidentBlocks)
    SelectiveScan(const __grid_constant__ Batch batch, int key_head_rows) {
  __shared__ Tile<T> tile;
  Band<T>(batch, key_head_rows, tile).Advance();
}

// Segments vary fastest, so that the blocks on a multiprocessor find their rates in its cache.
template <typename T>
cudaError_t Launch(const Batch& batch, cudaStream_t stream) {
  const int key_heads = batch.op.spec.key_heads;
  const int key_head_rows = static_cast<int>(batch.op.slot.rows) / key_heads;
  return LaunchKernel(
      SelectiveScan<T>,
      {.grid = dim3(batch.num_segments, CeilDiv(key_head_rows, T::kBandRows), key_heads),
       .block = kThreads,
       .stream = stream,
       .overlaps = batch.overlaps},
      batch, key_head_rows);
}

template <int InputBytes>
cudaError_t LaunchNarrow(const Batch& batch, cudaStream_t stream) {
  return batch.longest_segment > kMaxDecodeTokens ? Launch<PrefillTiling<InputBytes>>(batch, stream)
                                                  : Launch<DecodeTiling<InputBytes>>(batch, stream);
}

}  // namespace

cudaError_t LaunchSelectiveScan(const Batch& batch, cudaStream_t stream) {
  const OperatorSpec& spec = batch.op.spec;
  if (IsPublishedMamba1(spec)) return LaunchMamba1(batch, stream);
  if (spec.key_dim > DecodeTiling<2>::kColumns) return Launch<WideTiling>(batch, stream);
  return spec.dtype == DType::kFp32 ? LaunchNarrow<4>(batch, stream)
                                    : LaunchNarrow<2>(batch, stream);
}

}  // namespace rondo::cuda
