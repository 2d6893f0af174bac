// `rwkv7` with K = V = 64 and 16-bit inputs, token by token. kernels/low_rank.h has the recurrence.
//
// Work. A block takes one head of one segment, and holds its state in registers. The journal's
// entries, and then a few tokens at a time, become steps in shared memory: a warp derives each,
// with two channels to a lane. Every load of a decode step is issued before any is needed.
//
// Precision. All arithmetic is fp32, and both tilings sum in the same order.
#include <cuda_pipeline_primitives.h>

#include "kernels/cuda/head_grid.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/published_shapes.h"
#include "kernels/cuda/state_tile.cuh"
#include "kernels/cuda/team.cuh"
#include "kernels/low_rank.h"

namespace rondo::cuda {
namespace {

constexpr int kDim = 64;
constexpr int kPairs = kDim / 2;
constexpr int kEntryFloats = low_rank::Rwkv7EntryFloats(kDim, kDim);
static_assert(kPairs == WarpTeam::kSize);

// A journal entry, as it lies in a slot: see low_rank::Rwkv7Entry.
struct Entry {
  float2 key[kPairs];
  float2 rate[kPairs];
  float2 decay[kPairs];
  float2 values[kPairs];
};
static_assert(sizeof(Entry) == kEntryFloats * sizeof(float));

// An Entry is copied over its first four vectors. DeriveKeys then replaces the key and the rate.
struct alignas(16) Step {
  float added_key[kDim];
  float erased_key[kDim];  // Negated.
  float decay[kDim];
  float values[kDim];
  float unit_key[kDim];
};

template <int Warps>
struct Shared {
  Step journal[kJournalSteps];
  Step tokens[Warps];
  float queries[Warps][kDim];
  Segment segment;  // Here because the registers have no room for it.
};

// A lane's pairs of one token, as loaded.
struct Inputs {
  uint32_t r;
  uint32_t k;
  uint32_t v;
  uint32_t w;
  uint32_t a;
};

template <typename Tile>
class Head {
 public:
  static constexpr int kWarps = Tile::kThreads / WarpTeam::kSize;
  static_assert(Tile::kColumns == kDim && Tile::kBandRows == kDim);

  __device__ Head(const Batch& batch, const HeadGrid& grid, Shared<kWarps>& shared)
      : batch_(batch),
        op_(batch.op),
        grid_(grid),
        shared_(shared),
        segment_(shared.segment),
        k_k_(reinterpret_cast<const float2*>(op_.k_k)[blockIdx.x * kPairs + Lane()]),
        k_a_(reinterpret_cast<const float2*>(op_.k_a)[blockIdx.x * kPairs + Lane()]) {}

  __device__ void Advance() {
    const bool early = grid_.starts_early;
    if (early) AdmitSuccessor();
    if (threadIdx.x == 0) shared_.segment = batch_.SegmentAt(blockIdx.y);
    __syncthreads();
    // Loads return in order. The inputs go first, since they need arithmetic before they are used.
    Inputs inputs = {};
    if (!early) {
      if (batch_.overlaps) AwaitPredecessor();
      inputs = Fetch(0);
    }
    FetchJournal();
    if (segment_.read_slot != kNoSlot) tile_.Load(BaseState(segment_.read_slot));
    if (!early) StageToken(0, inputs);
    DeriveJournal();
    __syncthreads();

#pragma unroll 1
    for (int entry = 0; entry < segment_.journal_length; ++entry) Apply(shared_.journal[entry]);
    if (segment_.persist == Persist::kStateThenEntries) StoreBaseState();
    if (early) AwaitPredecessor();
#pragma unroll 1
    for (int first = 0; first < segment_.num_tokens; first += kWarps) {
      if (early || first > 0) {
        inputs = Fetch(first);
        __syncthreads();
        StageToken(first, inputs);
        __syncthreads();
      }
      const int count = min(kWarps, segment_.num_tokens - first);
#pragma unroll 1
      for (int i = 0; i < count; ++i) RunToken(first, i);
    }
    if (segment_.persist == Persist::kState) StoreBaseState();
  }

 private:
  static __device__ int Lane() { return WarpTeam::Member(); }
  static __device__ int Warp() { return threadIdx.x / WarpTeam::kSize; }
  static __device__ float2& PairOf(float* vector) {
    return reinterpret_cast<float2*>(vector)[Lane()];
  }

  __device__ DType Type() const { return Assume16Bit(op_.spec.dtype); }

  __device__ float* BaseState(Slot slot) const {
    return StateIn(batch_.pool, slot) + int64_t{blockIdx.x} * kDim * kDim;
  }

  __device__ float* EntryIn(Slot slot, int entry) const {
    const int place = (segment_.journal_start + entry) & (op_.slot.ring - 1);
    const int64_t index = blockIdx.x * op_.slot.ring + place;
    return StateIn(batch_.pool, slot) + op_.slot.keys + index * kEntryFloats;
  }

  __device__ void StoreBaseState() { tile_.Store(BaseState(segment_.write_slot)); }

  // Entries are dealt out from the last warp, since the first has the only token of most segments.
  __device__ void ForEntriesOfWarp(auto visit) const {
#pragma unroll 1
    for (int entry = kWarps - 1 - Warp(); entry < segment_.journal_length; entry += kWarps) {
      visit(entry);
    }
  }

  __device__ void FetchJournal() {
    ForEntriesOfWarp([&](int entry) {
      const auto* from = reinterpret_cast<const float4*>(EntryIn(segment_.read_slot, entry));
      auto* to = reinterpret_cast<float4*>(&shared_.journal[entry]);
#pragma unroll
      for (int i = 0; i < kEntryFloats / kFloatsPerVector; i += WarpTeam::kSize) {
        __pipeline_memcpy_async(to + i + Lane(), from + i + Lane(), sizeof(float4));
      }
    });
    __pipeline_commit();
  }

  __device__ void DeriveJournal() {
    __pipeline_wait_prior(0);
    __syncwarp();
    ForEntriesOfWarp([&](int entry) {
      Step& step = shared_.journal[entry];
      DeriveKeys(PairOf(step.added_key), PairOf(step.erased_key), step);
    });
  }

  __device__ void DeriveKeys(float2 key, float2 rate, Step& step) const {
    float2 unit = {__fmul_rn(key.x, k_k_.x), __fmul_rn(key.y, k_k_.y)};
    const float squares = WarpTeam::Sum(__fmaf_rn(unit.x, unit.x, __fmul_rn(unit.y, unit.y)));
    const float scale = rsqrtf(fmaxf(squares, low_rank::kLeastKeyNorm * low_rank::kLeastKeyNorm));
    unit = {unit.x * scale, unit.y * scale};
    PairOf(step.unit_key) = unit;
    PairOf(step.erased_key) = {-unit.x * rate.x, -unit.y * rate.y};
    PairOf(step.added_key) = {low_rank::AddedKey(key.x, rate.x, k_a_.x),
                              low_rank::AddedKey(key.y, rate.y, k_a_.y)};
  }

  // Loads the warp's token, of the kWarps tokens from `first` on.
  __device__ Inputs Fetch(int first) const {
    const int token = first + Warp();
    if (token >= segment_.num_tokens) return {};
    const RecordLayout& layout = op_.record;
    const std::byte* record = batch_.input + (segment_.first_token + token) * layout.input_bytes;
    const auto load = [&](int64_t tensor, int head) {
      return reinterpret_cast<const uint32_t*>(record + tensor)[head * kPairs + Lane()];
    };
    return {.r = load(layout.query, grid_.KeyHead()),
            .k = load(layout.key, grid_.KeyHead()),
            .v = load(layout.value, blockIdx.x),
            .w = load(layout.gate, blockIdx.x),
            .a = load(layout.beta, blockIdx.x)};
  }

  // Turns the warp's token into a step in shared memory, and writes its journal entry if the
  // segment keeps entries.
  __device__ void StageToken(int first, const Inputs& inputs) {
    const int token = first + Warp();
    if (token >= segment_.num_tokens) return;
    const auto widen = [&](uint32_t pair, auto gate) {
      return float2{gate(ToFloat(Type(), pair & 0xffff)), gate(ToFloat(Type(), pair >> 16))};
    };
    const OperatorSpec& spec = op_.spec;
    const auto as_given = [](float x) { return x; };
    const float2 rate = widen(inputs.a, [&](float a) { return QuickBeta(spec, a); });
    const float2 decay = widen(inputs.w, [&](float w) {
      return low_rank::DecayOf(
          spec.gate == Gate::kLog ? w : low_rank::kLeastLogDecay * QuickSigmoid(w));
    });
    const float2 key = widen(inputs.k, as_given);
    const float2 values = widen(inputs.v, as_given);

    Step& step = shared_.tokens[Warp()];
    PairOf(shared_.queries[Warp()]) = widen(inputs.r, [&](float r) { return r * spec.q_scale; });
    PairOf(step.decay) = decay;
    PairOf(step.values) = values;
    DeriveKeys(key, rate, step);
    if (segment_.persist == Persist::kState) return;
    Entry& entry =
        *reinterpret_cast<Entry*>(EntryIn(segment_.write_slot, segment_.journal_length + token));
    entry.key[Lane()] = key;
    entry.rate[Lane()] = rate;
    entry.decay[Lane()] = decay;
    entry.values[Lane()] = values;
  }

  __device__ void Apply(const Step& step) {
    const typename Tile::PerRow recalled = tile_.Multiply(step.unit_key);
    __syncwarp();  // Otherwise the compiler starts the update first, and runs out of registers.
    tile_.DecayAndAdd(step.decay, step.added_key, tile_.OfRows(step.values), step.erased_key,
                      recalled);
  }

  // Applies the i-th staged token, and writes its output.
  __device__ void RunToken(int first, int i) {
    Apply(shared_.tokens[i]);
    std::byte* output =
        batch_.output + (segment_.first_token + first + i) * op_.record.output_bytes;
    tile_.ForEachRow(tile_.Multiply(shared_.queries[i]), [&](int row, float sum) {
      StoreFloat(op_.record.fp32_output ? DType::kFp32 : Type(), sum, output,
                 blockIdx.x * kDim + row);
    });
  }

  const Batch& batch_;
  const OperatorView& op_;
  const HeadGrid& grid_;
  Shared<kWarps>& shared_;
  const Segment& segment_;
  const float2 k_k_;
  const float2 k_a_;
  Tile tile_;
};

template <typename Tile, int Resident>
__global__ void __launch_bounds__(Tile::kThreads, Resident)
    Rwkv7(const __grid_constant__ Batch batch, const __grid_constant__ HeadGrid grid) {
  using Memory = Shared<Head<Tile>::kWarps>;
  __shared__ __align__(16) std::byte memory[sizeof(Memory)];
  Head<Tile>(batch, grid, *reinterpret_cast<Memory*>(memory)).Advance();
}

template <typename Tile, int Resident>
cudaError_t Launch(const Batch& batch, cudaStream_t stream) {
  return LaunchHeadGrid(Rwkv7<Tile, Resident>, Tile::kThreads, Resident, batch, stream);
}

}  // namespace

bool IsPublishedRwkv7(const OperatorSpec& spec) {
  return ErasesAndAdds(spec.family) && spec.dtype != DType::kFp32 && spec.key_dim == kDim &&
         spec.value_dim == kDim;
}

cudaError_t LaunchRwkv7(const Batch& batch, cudaStream_t stream) {
  const int64_t blocks = int64_t{batch.num_segments} * batch.op.spec.value_heads;
  // 128 threads finish a head sooner, which suits a small batch. 64 threads read each step from
  // shared memory half as often, which suits a large one.
  return blocks <= int64_t{16} * batch.gpu.multiprocessors
             ? Launch<StateTile<128, 8, 4, 2, true>, 6>(batch, stream)
             : Launch<StateTile<64, 8, 8, 2, true>, 8>(batch, stream);
}

}  // namespace rondo::cuda
