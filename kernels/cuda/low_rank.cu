// `rwkv7` and `mamba3` of any shape, token by token, in decode and prefill. kernels/low_rank.h has
// the recurrences. The shapes of published models have quicker kernels, in rwkv7.cu and mamba3.cu.
//
// Work. A block takes one head of one segment, a band of rows at a time, and holds the band in
// registers. Each warp turns one of the next few journal entries or tokens into a step in shared
// memory, and the whole block applies those steps in order.
//
// Precision. All arithmetic is fp32. The order of a row's sums depends on key_dim alone.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/published_shapes.h"
#include "kernels/cuda/state_tile.cuh"
#include "kernels/cuda/team.cuh"
#include "kernels/low_rank.h"

namespace rondo::cuda {
namespace {

using low_rank::Step;

constexpr int kThreads = 128;
constexpr int kGroup = kThreads / WarpTeam::kSize;  // Tokens that are read at a time.
constexpr int kSteps = kGroup + 1;                  // In scratch: a group, and the step before it.

// A warp asks the cache for the first kilobyte or less of an array.
template <typename Element>
__device__ __forceinline__ void Prefetch(const Element* array, int64_t count) {
  constexpr int kSectorBytes = 32;
  const int first = WarpTeam::Member() * (kSectorBytes / static_cast<int>(sizeof(Element)));
  if (first < count) PrefetchToL1(array + first);
}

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
        last_(StepAt(kSteps - 1)) {}

  __device__ void Advance() {
    PrefetchGroup(0);
    if (segment_.read_slot != kNoSlot) {
      tile_.Load(BandIn(segment_.read_slot).BaseState());
      if (Trapezoidal) last_ = BandIn(segment_.read_slot).Carry();
      PrefetchJournal();
    }
    ClearScratch();
    for (int first = 0; first < segment_.journal_length; first += kGroup) ReplayGroup(first);
    ReadGroup(0);
    if (segment_.persist == Persist::kStateThenEntries) Store();

    for (int first = 0; first < segment_.num_tokens; first += kGroup) {
      const int end = min(first + kGroup, segment_.num_tokens);
      __syncthreads();
      if (Trapezoidal) RotateGroup(first, end);
      for (int token = first; token < end; ++token) RunToken(token);
      __syncthreads();
      if (Trapezoidal && segment_.persist != Persist::kState) RecordGroup(first);
      ReadGroup(first + kGroup);
    }
    if (segment_.persist == Persist::kState) Store();
  }

 private:
  static __device__ int WarpIndex() { return threadIdx.x / WarpTeam::kSize; }

  __device__ low_rank::BandInSlot BandIn(Slot slot) const {
    return {op_, band_, StateIn(batch_.pool, slot), segment_.journal_start};
  }

  __device__ int StepFloats() const { return low_rank::StepFloats(op_.slot, Tile::kBandRows); }

  // `index` counts the journal's entries, and then the tokens.
  __device__ Step StepAt(int index) const {
    return low_rank::StepAt(scratch_ + index % kSteps * StepFloats(), op_.slot, Tile::kBandRows);
  }

  __device__ Step StepOf(int token) const { return StepAt(segment_.journal_length + token); }

  // The zeros are the steps' padding, and the carry of a new session.
  __device__ void ClearScratch() const {
    if (op_.slot.pitch == op_.slot.columns && segment_.read_slot != kNoSlot) return;
    for (int i = threadIdx.x; i < kSteps * StepFloats(); i += kThreads) scratch_[i] = 0;
    __syncthreads();
  }

  __device__ const std::byte* RecordOf(int token) const {
    return batch_.input + (segment_.first_token + token) * op_.record.input_bytes;
  }

  __device__ low_rank::TokenReader<WarpTeam> ReaderOf(int token) const {
    return {op_, band_, RecordOf(token)};
  }

  // Without this and PrefetchGroup, a block would wait for memory once for each vector that it
  // reads.
  __device__ void PrefetchJournal() const {
    if (Trapezoidal && WarpIndex() == kGroup - 1) {
      Prefetch(last_.decay, op_.spec.angles);
      for (int i = 0; i < op_.slot.rank; ++i) {
        Prefetch(last_.Key(i), op_.slot.pitch);
        Prefetch(last_.Updates(i), band_.rows);
      }
    }
    for (int entry = WarpIndex(); entry < segment_.journal_length; entry += kGroup) {
      if constexpr (Trapezoidal) {
        const low_rank::Mamba3Entry parts = BandIn(segment_.read_slot).EntryOfMamba3(entry);
        Prefetch(parts.decay, op_.slot.decay_pitch);
        Prefetch(parts.values, band_.rows);
        for (int i = 0; i < op_.slot.rank; ++i) Prefetch(parts.Key(i), op_.slot.pitch);
      } else {
        Prefetch(BandIn(segment_.read_slot).EntryOfRwkv7(entry).key,
                 low_rank::Rwkv7EntryFloats(op_.slot.pitch, op_.spec.value_dim));
      }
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
    const int key_head = band_.head / spec.heads_per_key_head();
    prefetch(op_.record.query, key_head, spec.key_dim);
    prefetch(op_.record.key, key_head, spec.key_dim);
    prefetch(op_.record.value, band_.head, spec.value_dim);
    prefetch(op_.record.gate, band_.head, Trapezoidal ? 1 : spec.key_dim);
    prefetch(op_.record.beta, band_.head, Trapezoidal ? 1 : spec.key_dim);
  }

  // Each warp turns one of the tokens from `first` on into a step.
  __device__ void ReadGroup(int first) const {
    const int token = first + WarpIndex();
    if (token >= segment_.num_tokens) return;
    PrefetchGroup(first + kGroup);
    const Step step = StepOf(token);
    if constexpr (Trapezoidal) {
      ReaderOf(token).ReadMamba3(step);
    } else {
      ReaderOf(token).ReadRwkv7(step);
      if (segment_.persist != Persist::kState) {
        low_rank::CopyEntry<WarpTeam>(
            op_, band_, EntryIn(step),
            BandIn(segment_.write_slot).EntryOfRwkv7(segment_.journal_length + token));
      }
      low_rank::DeriveRwkv7Step<WarpTeam>(op_, band_.head, step);
    }
  }

  // Replays a group of journal entries. Each warp first turns one into a step.
  __device__ void ReplayGroup(int first) {
    const int end = min(first + kGroup, static_cast<int>(segment_.journal_length));
    if (const int entry = first + WarpIndex(); entry < end) DeriveStep(entry);
    __syncthreads();
    if constexpr (Trapezoidal) {
      for (int j = threadIdx.x; j < op_.spec.angles; j += kThreads) {
        for (int entry = first; entry < end; ++entry) low_rank::RotateKeys(op_, j, StepAt(entry));
      }
      __syncthreads();
    }
    for (int entry = first; entry < end; ++entry) Apply(StepAt(entry));
    __syncthreads();
  }

  __device__ void DeriveStep(int entry) const {
    const low_rank::BandInSlot source = BandIn(segment_.read_slot);
    const Step step = StepAt(entry);
    if constexpr (Trapezoidal) {
      low_rank::DeriveMamba3Step<WarpTeam>(op_, band_, source.EntryOfMamba3(entry), step);
    } else {
      low_rank::CopyEntry<WarpTeam>(op_, band_, source.EntryOfRwkv7(entry), EntryIn(step));
      low_rank::DeriveRwkv7Step<WarpTeam>(op_, band_.head, step);
    }
  }

  // Each thread takes one angle through the group's tokens, since angles accumulate.
  __device__ void RotateGroup(int first, int end) const {
    for (int j = threadIdx.x; j < op_.spec.angles; j += kThreads) {
      for (int token = first; token < end; ++token) {
        low_rank::Rotate(op_, j, token == first ? last_ : StepOf(token - 1), StepOf(token));
      }
    }
    __syncthreads();
  }

  // Writes the group's journal entries. The barrier keeps the next group from overwriting them
  // in scratch.
  __device__ void RecordGroup(int first) const {
    const int token = first + WarpIndex();
    if (token < segment_.num_tokens) {
      ReaderOf(token).RecordMamba3(
          StepOf(token),
          BandIn(segment_.write_slot).EntryOfMamba3(segment_.journal_length + token));
    }
    __syncthreads();
  }

  __device__ void Store() {
    const low_rank::BandInSlot target = BandIn(segment_.write_slot);
    tile_.Store(target.BaseState());
    if (!Trapezoidal) return;
    // The old carry may be in the same place. Other threads, and later bands, read its keys.
    __syncthreads();
    if (WarpIndex() > 0) return;
    low_rank::CopyUpdates<WarpTeam>(op_, band_, last_, target.Carry());
    if (band_.first_row + band_.rows == op_.spec.value_dim) {
      low_rank::CopyKeysAndAngles<WarpTeam>(op_, last_, target.Carry());
    }
  }

  __device__ void AddProducts(const Step& step, float weight) {
    for (int i = 0; i < op_.slot.rank; ++i)
      tile_.AddProduct(step.Key(i), tile_.OfRows(step.Updates(i)), weight);
  }

  __device__ void Apply(const Step& step) {
    if constexpr (Trapezoidal) {
      const float* weights = step.decay + op_.spec.angles;
      tile_.Decay(weights[kStateWeight]);
      AddProducts(last_, weights[kLastTokenWeight]);
      AddProducts(step, weights[kTokenWeight]);
      last_ = step;
    } else {
      const auto recalled = tile_.Multiply(step.Query(1));
      tile_.DecayAndAdd(step.decay, step.Key(0),
                        MakeStrip<Tile::kRows>([&](int r) { return -recalled[r]; }), step.Key(1),
                        tile_.OfRows(step.Updates(1)));
    }
  }

  // Applies a token's step, and writes its outputs.
  __device__ void RunToken(int token) {
    const OperatorSpec& spec = op_.spec;
    const Step step = StepOf(token);
    Apply(step);

    std::byte* output = batch_.output + (segment_.first_token + token) * op_.record.output_bytes;
    for (int i = 0; i < spec.readouts(); ++i) {
      const int first = (i * spec.value_heads + band_.head) * spec.value_dim + band_.first_row;
      tile_.ForEachRow(tile_.Multiply(step.Query(i)), [&](int row, float sum) {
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
  Step last_;  // The previous step, which only `mamba3` needs.
};

template <bool Trapezoidal, typename Tile>
__global__ void __launch_bounds__(kThreads, Tile::kRows < 4 ? 4 : 3)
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
  static_assert(bytes_for(kLargest) <= kPortableSharedBytes);

  const auto kernel =
      IsTrapezoidal(batch.op.spec.family) ? LowRank<true, Tile> : LowRank<false, Tile>;
  if constexpr (bytes_for(kLargest) > 48 * 1024) {
    const cudaError_t error = SetSharedLimit(kernel, bytes_for(kLargest));
    if (error != cudaSuccess) return error;
  }
  const dim3 grid(batch.op.spec.value_heads, batch.num_segments);
  kernel<<<grid, kThreads, bytes_for(batch.op.slot), stream>>>(batch);
  return cudaGetLastError();
}

}  // namespace

cudaError_t LaunchLowRank(const Batch& batch, cudaStream_t stream) {
  if (IsPublishedRwkv7(batch.op.spec)) return LaunchRwkv7(batch, stream);
  if (IsPublishedMamba3(batch.op.spec)) return LaunchMamba3(batch, stream);
  using Narrow = StateTile<kThreads, 4, 2>;
  using Usual = StateTile<kThreads, 8, 4>;
  using Widest = StateTile<kThreads, 32, 4>;
  static_assert(Widest::kColumns == kMaxHeadDim);
  const int columns = batch.op.slot.columns;
  if (columns <= Narrow::kColumns) return Launch<Narrow>(batch, stream);
  return columns <= Usual::kColumns ? Launch<Usual>(batch, stream) : Launch<Widest>(batch, stream);
}

}  // namespace rondo::cuda
