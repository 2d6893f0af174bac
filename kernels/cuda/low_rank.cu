// `rwkv7` and `mamba3`, token by token, in decode and prefill. kernels/low_rank.h has the
// recurrences.
//
// Work. A block takes one head of one segment, a band of rows at a time, and holds the band in
// registers. The usual heads are one band. It replays the journal straight from the slot. Then each
// warp turns one of the next few tokens into a step in shared memory, and all take those in order.
//
// Precision. All arithmetic is fp32. The order of a row's sums depends on key_dim alone.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/team.cuh"
#include "kernels/low_rank.h"

namespace rondo::cuda {
namespace {

using low_rank::Step;

constexpr int kThreads = 128;
constexpr int kGroup = kThreads / WarpTeam::kSize;  // Tokens that are read at a time.
constexpr int kSteps = kGroup + 1;                  // With the one before them.

// A warp asks the cache for the first kilobyte or less of an array.
template <typename Element>
__device__ __forceinline__ void Prefetch(const Element* array, int64_t count) {
  constexpr int kSectorBytes = 32;
  const int first = WarpTeam::Member() * (kSectorBytes / static_cast<int>(sizeof(Element)));
  if (first < count) asm volatile("prefetch.global.L1 [%0];" ::"l"(array + first));
}

// A thread's part of a band: 16 columns of some rows, which it shares with RowLanes - 1 others.
template <int RowLanes, int Rows>
class Tile {
 public:
  static constexpr int kQuads = 4;
  static constexpr int kColumns = RowLanes * kQuads * kFloatsPerVector;
  static constexpr int kBandRows = kThreads / RowLanes * Rows;
  static constexpr int kResidentBlocks = Rows < 4 ? 4 : 3;

  __device__ Tile(int rows, int pitch) : rows_(rows), pitch_(pitch) {}

  __device__ void Load(const float* band) {
    ForEachQuad([&](float4& s, int r, int column) {
      if (Row(r) < rows_) s = QuadAt(band + Row(r) * pitch_ + column);
    });
  }

  __device__ void Store(float* band) {
    ForEachQuad([&](const float4& s, int r, int column) {
      if (Row(r) < rows_) *reinterpret_cast<float4*>(band + Row(r) * pitch_ + column) = s;
    });
  }

  // The state changes through these alone, in operations that the compiler may not fuse.
  __device__ void Decay(float factor) {
    ForEachQuad([&](float4& s, int, int) { s = Times(s, {factor, factor, factor, factor}); });
  }

  __device__ void Decay(const float* factors) {
    ForEachQuad([&](float4& s, int, int column) { s = Times(s, QuadAt(factors + column)); });
  }

  __device__ void AddProduct(const float* key, const float* updates, float weight) {
    float u[Rows];
#pragma unroll
    for (int r = 0; r < Rows; ++r) u[r] = Row(r) < rows_ ? __fmul_rn(weight, updates[Row(r)]) : 0;
    ForEachQuad([&](float4& s, int r, int column) {
      const float4 k = QuadAt(key + column);
      s = {__fmaf_rn(k.x, u[r], s.x), __fmaf_rn(k.y, u[r], s.y), __fmaf_rn(k.z, u[r], s.z),
           __fmaf_rn(k.w, u[r], s.w)};
    });
  }

  // Calls use(row, the row's product with `vector`) in one thread for each row.
  template <typename Use>
  __device__ void Multiply(const float* vector, Use use) {
    float sums[Rows] = {};
    ForEachQuad([&](const float4& s, int r, int column) {
      const float4 x = QuadAt(vector + column);
      sums[r] = fmaf(s.w, x.w, fmaf(s.z, x.z, fmaf(s.y, x.y, fmaf(s.x, x.x, sums[r]))));
    });
    float mine = 0;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
#pragma unroll
      for (int lanes = 1; lanes < RowLanes; lanes *= 2) {
        sums[r] += __shfl_xor_sync(~0U, sums[r], lanes);
      }
      if (r == Lane()) mine = sums[r];
    }
    if (Lane() < Rows && Row(Lane()) < rows_) use(Row(Lane()), mine);
  }

 private:
  static_assert(Rows <= RowLanes && RowLanes <= WarpTeam::kSize);

  static __device__ int Lane() { return threadIdx.x % RowLanes; }
  static __device__ int Row(int r) { return threadIdx.x / RowLanes * Rows + r; }

  static __device__ float4 QuadAt(const float* at) { return *reinterpret_cast<const float4*>(at); }

  static __device__ float4 Times(float4 a, float4 b) {
    return {__fmul_rn(a.x, b.x), __fmul_rn(a.y, b.y), __fmul_rn(a.z, b.z), __fmul_rn(a.w, b.w)};
  }

  // Calls visit(quad, its row among the thread's, its first column) for those within the pitch.
  template <typename Visit>
  __device__ void ForEachQuad(Visit visit) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const int column = (quad * RowLanes + Lane()) * kFloatsPerVector;
      if (column >= pitch_) continue;
#pragma unroll
      for (int r = 0; r < Rows; ++r) visit(quads_[r][quad], r, column);
    }
  }

  const int rows_;
  const int pitch_;
  float4 quads_[Rows][kQuads] = {};
};

// Takes one band through a segment.
template <bool Trapezoidal, typename Tile>
class BandRun {
 public:
  __device__ BandRun(const Batch& batch, const Segment& segment, int first_row, float* scratch)
      : batch_(batch),
        op_(batch.op),
        segment_(segment),
        band_{.head = static_cast<int>(blockIdx.x),
              .first_row = first_row,
              .rows = min(Tile::kBandRows, op_.spec.value_dim - first_row)},
        scratch_(scratch),
        tile_(band_.rows, op_.slot.pitch),
        last_(StepOf(kSteps - 1)) {}

  __device__ void Advance() {
    PrefetchGroup(0);
    if (segment_.read_slot != kNoSlot) {
      tile_.Load(In(segment_.read_slot).Checkpoint());
      if (Trapezoidal) last_ = In(segment_.read_slot).Carry();
      PrefetchJournal();
    }
    ClearScratch();
    ReadGroup(0);  // Its loads overlap those of the checkpoint.
    for (int entry = 0; entry < segment_.journal_length; ++entry) {
      Apply(In(segment_.read_slot).Entry(entry));
    }
    if (segment_.persist == Persist::kStateThenEntries) Store();

    for (int first = 0; first < segment_.num_tokens; first += kGroup) {
      const int end = min(first + kGroup, segment_.num_tokens);
      __syncthreads();
      if (Trapezoidal) TurnGroup(first, end);
      for (int token = first; token < end; ++token) Consume(token);
      __syncthreads();
      if (segment_.persist != Persist::kState) RecordGroup(first);
      ReadGroup(first + kGroup);
    }
    if (segment_.persist == Persist::kState) Store();
  }

 private:
  static __device__ int WarpIndex() { return threadIdx.x / WarpTeam::kSize; }

  __device__ low_rank::BandInSlot In(Slot slot) const {
    return {op_, band_, StateIn(batch_.pool, slot), segment_.journal_start};
  }

  __device__ int StepFloats() const { return low_rank::StepFloats(op_.slot, Tile::kBandRows); }

  __device__ Step StepOf(int token) const {
    return low_rank::StepAt(scratch_ + token % kSteps * StepFloats(), op_.slot, Tile::kBandRows);
  }

  // The zeros are the steps' padding, and the carry of a new session.
  __device__ void ClearScratch() const {
    if (op_.slot.pitch == op_.slot.columns && segment_.read_slot != kNoSlot) return;
    for (int i = threadIdx.x; i < kSteps * StepFloats(); i += kThreads) scratch_[i] = 0;
    __syncthreads();
  }

  __device__ const std::byte* RecordOf(int token) const {
    return batch_.input + (segment_.first_token + token) * op_.record.input_bytes;
  }

  // Without these two, a block would wait for memory once for each vector that it reads.
  __device__ void PrefetchJournal() const {
    const auto prefetch = [&](const Step& step, int decays) {
      Prefetch(step.decay, decays);
      for (int i = 0; i < op_.slot.rank; ++i) {
        Prefetch(step.Key(i), op_.slot.pitch);
        Prefetch(step.Updates(i), band_.rows);
      }
    };
    if (Trapezoidal && WarpIndex() == kGroup - 1) prefetch(last_, op_.spec.angles);
    for (int entry = WarpIndex(); entry < segment_.journal_length; entry += kGroup) {
      prefetch(In(segment_.read_slot).Entry(entry), op_.slot.decay_pitch);
    }
  }

  __device__ void PrefetchGroup(int first) const {
    const int token = first + WarpIndex();
    if (token >= segment_.num_tokens) return;
    const OperatorSpec& spec = op_.spec;
    const auto prefetch = [&](int64_t tensor, int head, int size) {
      const int64_t bytes = size * SizeOf(spec.dtype);
      Prefetch(RecordOf(token) + tensor + head * bytes, bytes);
    };
    const int key_head = band_.head / (spec.value_heads / spec.key_heads);
    prefetch(op_.record.query, key_head, spec.key_dim);
    prefetch(op_.record.key, key_head, spec.key_dim);
    prefetch(op_.record.value, band_.head, spec.value_dim);
    prefetch(op_.record.gate, band_.head, Trapezoidal ? 1 : spec.key_dim);
    prefetch(op_.record.beta, band_.head, Trapezoidal ? 1 : spec.key_dim);
  }

  __device__ void ReadGroup(int first) const {
    const int token = first + WarpIndex();
    if (token >= segment_.num_tokens) return;
    PrefetchGroup(first + kGroup);
    const low_rank::TokenReader<WarpTeam> reader(op_, band_, RecordOf(token));
    Trapezoidal ? reader.ReadMamba3(StepOf(token)) : reader.ReadRwkv7(StepOf(token));
  }

  // A thread an angle.
  __device__ void TurnGroup(int first, int end) const {
    for (int j = threadIdx.x; j < op_.spec.angles; j += kThreads) {
      for (int token = first; token < end; ++token) {
        low_rank::Turn(op_, j, token == first ? last_ : StepOf(token - 1), StepOf(token));
      }
    }
    __syncthreads();
  }

  // The next group is about to be read into the same steps, so all must wait.
  __device__ void RecordGroup(int first) const {
    const int token = first + WarpIndex();
    if (token < segment_.num_tokens) {
      const Step entry = In(segment_.write_slot).Entry(segment_.journal_length + token);
      low_rank::CopyKeys<WarpTeam>(op_, op_.slot.decay_pitch, StepOf(token), entry);
      low_rank::CopyUpdates<WarpTeam>(op_, band_, StepOf(token), entry);
    }
    __syncthreads();
  }

  __device__ void Store() {
    const low_rank::BandInSlot target = In(segment_.write_slot);
    tile_.Store(target.Checkpoint());
    if (!Trapezoidal) return;
    // The old carry may be in the same place. Other threads, and later bands, read its keys.
    __syncthreads();
    if (WarpIndex() > 0) return;
    low_rank::CopyUpdates<WarpTeam>(op_, band_, last_, target.Carry());
    if (band_.first_row + band_.rows == op_.spec.value_dim) {
      low_rank::CopyKeys<WarpTeam>(op_, op_.spec.angles, last_, target.Carry());
    }
  }

  __device__ void AddProducts(const Step& step, float weight) {
    for (int i = 0; i < op_.slot.rank; ++i) tile_.AddProduct(step.Key(i), step.Updates(i), weight);
  }

  __device__ void Apply(const Step& step) {
    if constexpr (Trapezoidal) {
      const float* weights = step.decay + op_.spec.angles;
      tile_.Decay(weights[kStateWeight]);
      AddProducts(last_, weights[kLastTokenWeight]);
      AddProducts(step, weights[kTokenWeight]);
      last_ = step;
    } else {
      tile_.Decay(step.decay);
      AddProducts(step, 1);
    }
  }

  __device__ void Consume(int token) {
    const OperatorSpec& spec = op_.spec;
    const Step step = StepOf(token);
    if (!Trapezoidal) {
      tile_.Multiply(step.Query(1), [&](int row, float sum) { step.Updates(0)[row] = -sum; });
      __syncwarp();  // A row's threads are of one warp.
    }
    Apply(step);

    std::byte* output = batch_.output + (segment_.first_token + token) * op_.record.output_bytes;
    for (int i = 0; i < spec.readouts(); ++i) {
      const int first = (i * spec.value_heads + band_.head) * spec.value_dim + band_.first_row;
      tile_.Multiply(step.Query(i), [&](int row, float sum) {
        if (Trapezoidal) sum = fmaf(op_.d[band_.head], step.Updates(i)[row], sum);
        StoreFloat(op_.record.fp32_output ? DType::kFp32 : spec.dtype, sum, output, first + row);
      });
    }
  }

  const Batch& batch_;
  const OperatorView& op_;
  const Segment& segment_;
  const low_rank::Band band_;
  float* const scratch_;
  Tile tile_;
  Step last_;  // Only `mamba3` follows it.
};

template <bool Trapezoidal, typename Tile>
__global__ void __launch_bounds__(kThreads, Tile::kResidentBlocks)
    LowRank(const __grid_constant__ Batch batch) {
  extern __shared__ __align__(16) float scratch[];
  const Segment segment = batch.SegmentAt(blockIdx.y);
  for (int row = 0; row < batch.op.spec.value_dim; row += Tile::kBandRows) {
    if (row > 0) __syncthreads();
    BandRun<Trapezoidal, Tile>(batch, segment, row, scratch).Advance();
  }
}

template <typename Tile>
cudaError_t Launch(const Batch& batch, cudaStream_t stream) {
  constexpr SlotLayout kLargest = {
      .pitch = Tile::kColumns, .rank = kMaxMimoRank, .decay_pitch = Tile::kColumns};
  const auto bytes_for = [](const SlotLayout& slot) constexpr {
    return kSteps * low_rank::StepFloats(slot, Tile::kBandRows) * sizeof(float);
  };
  static_assert(bytes_for(kLargest) <= 99 * 1024, "the most that sm_86 gives a block");

  const auto kernel =
      IsTrapezoidal(batch.op.spec.family) ? LowRank<true, Tile> : LowRank<false, Tile>;
  if constexpr (bytes_for(kLargest) > 48 * 1024) {
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes_for(kLargest));
    if (error != cudaSuccess) return error;
  }
  const dim3 grid(batch.op.spec.value_heads, batch.num_segments);
  kernel<<<grid, kThreads, bytes_for(batch.op.slot), stream>>>(batch);
  return cudaGetLastError();
}

}  // namespace

cudaError_t LaunchLowRank(const Batch& batch, cudaStream_t stream) {
  using Narrow = Tile<4, 2>;
  using Usual = Tile<8, 4>;
  using Widest = Tile<32, 4>;
  static_assert(Widest::kColumns == kMaxHeadDim);
  const int columns = batch.op.slot.columns;
  if (columns <= Narrow::kColumns) return Launch<Narrow>(batch, stream);
  return columns <= Usual::kColumns ? Launch<Usual>(batch, stream) : Launch<Widest>(batch, stream);
}

}  // namespace rondo::cuda
