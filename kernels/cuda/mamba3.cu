// `mamba3` with K = 128, V = 64 and 16-bit inputs, single-input or of rank 4, token by token.
// kernels/low_rank.h has the recurrence.
//
// Work. A block takes one head of one segment, and holds its state in registers. It copies the
// carry and the journal to shared memory, and turns each entry and then each token into a step
// there. For that, a thread has one pair of channels, of the keys or of the queries, and keeps that
// pair's angle. Every load of a decode step is issued before any is needed.
//
// Precision. fp32, but see mamba3_state.cuh for the products of rank 4.
#include <cuda_pipeline_primitives.h>

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/head_grid.cuh"
#include "kernels/cuda/mamba3_state.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/published_shapes.h"
#include "kernels/low_rank.h"

namespace rondo::cuda {
namespace mamba3 {
namespace {

constexpr int kWarps = kThreads / 32;
// A token is staged while other threads may still be applying the one before it, which also reads
// its own predecessor.
constexpr int kTokenSteps = 3;

template <int Rank>
struct Shared {
  // The carry, and then the entries. An entry arrives with its values as updates[0], and becomes
  // its step in place.
  Step<Rank> journal[1 + kJournalSteps];
  Step<Rank> tokens[kTokenSteps];
  Vectors<Rank> queries[2];
  Segment segment;  // Here because the registers have no room for it.
};

// A thread's share of a token, as loaded.
template <int Rank>
struct Inputs {
  uint32_t pairs[Rank][2];
  uint32_t dt;
  uint32_t angle;
  uint32_t x;
  uint32_t a;
  uint32_t trap;
};

template <int Rank>
class Head {
 public:
  __device__ Head(const Batch& batch, const HeadGrid& grid, Shared<Rank>& shared)
      : batch_(batch), op_(batch.op), grid_(grid), shared_(shared), segment_(shared.segment) {}

  __device__ void Advance() {
    const bool early = grid_.starts_early;
    if (early) AdmitSuccessor();
    if (threadIdx.x == 0) shared_.segment = batch_.SegmentAt(blockIdx.y);
    __syncthreads();
    if (!early && batch_.overlaps) AwaitPredecessor();
    // Loads return in order. The inputs go first, since they need arithmetic before they are used.
    Inputs<Rank> inputs = {};
    if (!early) inputs = Fetch(0);
    angle_ = LoadAngle();
    LoadRankParameters();
    FetchCarry();
    FetchJournal();
    if (segment_.read_slot != kNoSlot) state_.Load(BaseState(segment_.read_slot, blockIdx.x));
    if (!early && Warp() == 1) PrefetchAhead();
    dt_bias_ = op_.dt_bias[blockIdx.x];
    skip_ = op_.d[blockIdx.x];
    const float angle_before = angle_;
    if (!early) StageToken(0, inputs);
    __pipeline_wait_prior(0);
    __syncthreads();
    if (HasKeys()) DeriveJournal();
    __syncthreads();

    const Step<Rank>* last = shared_.journal;
#pragma unroll 1
    for (int entry = 0; entry < segment_.journal_length; ++entry, ++last)
      state_.Apply(last[0], last[1]);
    if (segment_.persist == Persist::kStateThenEntries) Store(*last, angle_before);
    if (early) AwaitPredecessor();
    // Rank 4 has no registers to keep parameters or inputs in while it applies a step.
    if (early && Rank == 1) inputs = Fetch(0);
#pragma unroll 1
    for (int token = 0; token < segment_.num_tokens; ++token) {
      if (early || token > 0) {
        if (Rank > 1) {
          inputs = Fetch(token);
          LoadRankParameters();
        }
        StageToken(token, inputs);
        __syncthreads();
      }
      if (Rank == 1) inputs = Fetch(token + 1);
      const Step<Rank>& step = shared_.tokens[token % kTokenSteps];
      state_.Apply(*last, step);
      WriteOutputs(token, step);
      last = &step;
    }
    if (segment_.persist == Persist::kState) Store(*last, angle_);
  }

 private:
  static __device__ int Warp() { return threadIdx.x / 32; }
  static __device__ int Pair() { return threadIdx.x % kPairs; }
  static __device__ int Channel(int side) {
    return Rank == 1 ? 2 * Pair() + side : Pair() + side * kPairs;
  }
  // The first half of the block stages the keys, and a value each. The second stages the queries,
  // and its last thread the weights.
  static __device__ bool HasKeys() { return threadIdx.x < kPairs; }
  static __device__ bool HasWeights() { return threadIdx.x == kThreads - 1; }
  static_assert(kPairs == kValueDim && 2 * kPairs == kThreads);

  __device__ bool Rotates() const { return Pair() < op_.spec.angles; }

  __device__ DType Type() const { return Assume16Bit(op_.spec.dtype); }

  __device__ float* BaseState(Slot slot, int64_t head) const {
    return StateIn(batch_.pool, slot) + head * kValueDim * kKeyDim;
  }

  // These two are low_rank::BandInSlot's, with the sizes known to the compiler.
  __device__ low_rank::Step CarryIn(Slot slot, int head) const {
    float* floats = StateIn(batch_.pool, slot);
    return {.keys = floats + op_.slot.last_keys + head * Rank * kKeyDim,
            .decay = floats + op_.slot.angles + head * op_.spec.angles,
            .updates = floats + op_.slot.last_values + head * Rank * kValueDim,
            .key_stride = kKeyDim,
            .update_stride = kValueDim};
  }

  __device__ low_rank::Mamba3Entry EntryIn(Slot slot, int head, int index) const {
    const SlotLayout& layout = op_.slot;
    float* floats = StateIn(batch_.pool, slot);
    const auto place = [&](int of) { return of * layout.ring + (index & (layout.ring - 1)); };
    return {.keys = floats + layout.keys + place(grid_.key_heads.Of(head)) * kKeyDim,
            .decay = floats + layout.decays + place(head) * layout.decay_pitch,
            .values = floats + layout.updates + place(head) * kValueDim,
            .key_stride = op_.spec.key_heads * layout.ring * kKeyDim};
  }

  __device__ low_rank::Mamba3Entry OwnEntryIn(Slot slot, int entry) const {
    return EntryIn(slot, blockIdx.x, segment_.journal_start + entry);
  }

  // By one warp, in which four lanes take an entry. Its keys are left out, since heads share them.
  __device__ void PrefetchAhead() const {
    const auto [segment, head] = grid_.look_ahead.From(batch_, blockIdx.y, blockIdx.x);
    const Slot slot = segment.read_slot;
    if (slot == kNoSlot) return;
    if (Lane() == 0) {
      const low_rank::Step carry = CarryIn(slot, head);
      PrefetchRangeToL2(BaseState(slot, head), kValueDim * kKeyDim);
      PrefetchRangeToL2(carry.keys, Rank * kKeyDim);
      PrefetchRangeToL2(carry.updates, Rank * kValueDim);
      if (segment.journal_length == 0) PrefetchToL2(carry.decay);
    }
    constexpr int kLineFloats = 32;
    if (Lane() / 4 >= segment.journal_length) return;
    const low_rank::Mamba3Entry entry = EntryIn(slot, head, segment.journal_start + Lane() / 4);
    PrefetchToL2((Lane() % 4 < 2 ? entry.values : entry.decay) + Lane() % 2 * kLineFloats);
  }

  // The angle of the thread's pair, after the journal's last entry.
  __device__ float LoadAngle() const {
    if (segment_.read_slot == kNoSlot || !Rotates()) return 0;
    const int length = segment_.journal_length;
    return (length > 0 ? OwnEntryIn(segment_.read_slot, length - 1).decay
                       : CarryIn(segment_.read_slot, blockIdx.x).decay)[Pair()];
  }

  __device__ void LoadRankParameters() {
    const float* biases = HasKeys() ? op_.b_bias : op_.c_bias;
    biases += blockIdx.x * Rank * kKeyDim + Channel(0);
    const float* weights = op_.mimo_x + (Rank > 1 ? blockIdx.x * Rank * kValueDim + Pair() : 0);
#pragma unroll
    for (int i = 0; i < Rank; ++i, biases += kKeyDim) {
      biases_[i] = {biases[0], biases[Rank == 1 ? 1 : kPairs]};
      value_weights_[i] = Rank > 1 ? weights[i * kValueDim] : 1;
    }
  }

  // A warp starts to copy `Count` floats to shared memory.
  template <int Count>
  static __device__ void FetchVector(float* to, const float* from) {
    const int first = Lane() * kFloatsPerVector;
    if (first < Count) __pipeline_memcpy_async(to + first, from + first, sizeof(float4));
  }

  __device__ void FetchCarry() {
    static_assert(Rank <= kWarps);
    const int i = kWarps - 1 - Warp();
    if (i >= Rank) return;
    Step<Rank>& to = shared_.journal[0];
    if (segment_.read_slot != kNoSlot) {
      const low_rank::Step from = CarryIn(segment_.read_slot, blockIdx.x);
      FetchVector<kKeyDim>(to.keys[i], from.Key(i));
      FetchVector<kValueDim>(to.updates[i], from.Updates(i));
      return;
    }
    reinterpret_cast<float4*>(to.keys[i])[Lane()] = {};
    reinterpret_cast<float2*>(to.updates[i])[Lane()] = {};
  }

  // Each warp copies whole entries.
  __device__ void FetchJournal() {
#pragma unroll 1
    for (int entry = Warp(); entry < segment_.journal_length; entry += kWarps) {
      const low_rank::Mamba3Entry from = OwnEntryIn(segment_.read_slot, entry);
      Step<Rank>& to = shared_.journal[1 + entry];
#pragma unroll
      for (int i = 0; i < Rank; ++i) FetchVector<kKeyDim>(to.keys[i], from.Key(i));
      FetchVector<kValueDim>(to.updates[0], from.values);
      const int angles = op_.spec.angles;
#pragma unroll 1
      for (int j = Lane(); j < angles + kNumTrapezoidWeights; j += 32) {
        __pipeline_memcpy_async(j < angles ? &to.angles[j] : &to.weights[j - angles],
                                from.decay + j, sizeof(float));
      }
    }
    __pipeline_commit();
  }

  __device__ void DeriveJournal() {
#pragma unroll 1
    for (int entry = 0; entry < segment_.journal_length; ++entry) {
      Step<Rank>& step = shared_.journal[1 + entry];
      RotateInto(step.keys, Rotates() ? step.angles[Pair()] : 0, 1,
                 [&](int i, int side) { return step.keys[i][Channel(side)]; });
      SpreadValue(step.updates[0][Pair()], step);
    }
  }

  // Adds the biases to the thread's pairs, which raw_at(rank, side) gives, and scales and rotates
  // them. The roundings are explicit, so that a replayed step has the bits of the original one.
  template <typename RawAt>
  __device__ void RotateInto(Vectors<Rank>& vectors, float angle, float scale, RawAt raw_at) const {
    float sine = 0;
    float cosine = 1;
    if (Rotates()) sincospif(__fmul_rn(angle, std::numbers::inv_pi_v<float>), &sine, &cosine);
#pragma unroll
    for (int i = 0; i < Rank; ++i) {
      const float x = __fmul_rn(raw_at(i, 0) + biases_[i].x, scale);
      const float y = __fmul_rn(raw_at(i, 1) + biases_[i].y, scale);
      vectors[i][Channel(0)] = __fmaf_rn(x, cosine, __fmul_rn(-y, sine));
      vectors[i][Channel(1)] = __fmaf_rn(x, sine, __fmul_rn(y, cosine));
    }
  }

  __device__ void SpreadValue(float x, Step<Rank>& step) const {
#pragma unroll
    for (int i = 0; i < Rank; ++i) step.updates[i][Pair()] = x * value_weights_[i];
  }

  __device__ Inputs<Rank> Fetch(int token) const {
    Inputs<Rank> inputs = {};
    if (token >= segment_.num_tokens) return inputs;
    const RecordLayout& layout = op_.record;
    const std::byte* record = batch_.input + (segment_.first_token + token) * layout.input_bytes;
    const auto load = [&](int64_t tensor, int index) -> uint32_t {
      return reinterpret_cast<const uint16_t*>(record + tensor)[index];
    };
    inputs.dt = load(layout.gate, blockIdx.x);
    if (Rotates()) inputs.angle = load(layout.angle, Pair());
    if (HasKeys()) inputs.x = load(layout.value, blockIdx.x * kValueDim + Pair());
    if (HasWeights()) {
      inputs.a = load(layout.rate, blockIdx.x);
      inputs.trap = load(layout.beta, blockIdx.x);
    }
#pragma unroll
    for (int i = 0; i < 2 * Rank; ++i) {
      const int head = i / 2 * op_.spec.key_heads + grid_.KeyHead();
      inputs.pairs[i / 2][i % 2] =
          load(HasKeys() ? layout.key : layout.query, head * kKeyDim + Channel(i % 2));
    }
    return inputs;
  }

  // Rotates a token into a step in shared memory, and writes its journal entry if the segment keeps
  // entries.
  __device__ void StageToken(int token, const Inputs<Rank>& inputs) {
    if (token >= segment_.num_tokens) return;
    const OperatorSpec& spec = op_.spec;
    Step<Rank>& step = shared_.tokens[token % kTokenSteps];
    const float size = ClampedStep(spec, ToFloat(Type(), inputs.dt) + dt_bias_);
    if (Rotates()) {
      const float rotation = low_rank::RotationOf(ToFloat(Type(), inputs.angle), size);
      angle_ = low_rank::AddAngles(angle_, rotation);
    }
    RotateInto(HasKeys() ? step.keys : shared_.queries[token % 2], angle_,
               HasKeys() ? 1 : spec.q_scale,
               [&](int i, int side) { return ToFloat(Type(), inputs.pairs[i][side]); });
    const bool records = segment_.persist != Persist::kState;
    if (HasKeys()) {
      SpreadValue(ToFloat(Type(), inputs.x), step);
      if (records) Record(inputs, NewEntry(token));
    } else if (HasWeights()) {
      low_rank::WeighStep(spec, size, ToFloat(Type(), inputs.a), ToFloat(Type(), inputs.trap),
                          step.weights);
#pragma unroll
      for (int i = 0; records && i < kNumTrapezoidWeights; ++i)
        NewEntry(token).decay[spec.angles + i] = step.weights[i];
    }
  }

  __device__ low_rank::Mamba3Entry NewEntry(int token) const {
    return OwnEntryIn(segment_.write_slot, segment_.journal_length + token);
  }

  // Writes the thread's share of a token's value, angles and keys.
  __device__ void Record(const Inputs<Rank>& inputs, const low_rank::Mamba3Entry& to) const {
    to.values[Pair()] = ToFloat(Type(), inputs.x);
    if (Rotates()) to.decay[Pair()] = angle_;
    const bool leads_key_head = blockIdx.x * op_.spec.key_heads == grid_.KeyHead() * gridDim.x;
    if (!leads_key_head) return;
#pragma unroll
    for (int i = 0; i < 2 * Rank; ++i) {
      to.Key(i / 2)[Channel(i % 2)] = ToFloat(Type(), inputs.pairs[i / 2][i % 2]);
    }
  }

  // Writes the base state and its carry.
  __device__ void Store(const Step<Rank>& last, float angle) {
    state_.Store(BaseState(segment_.write_slot, blockIdx.x));
    if (!HasKeys()) return;
    const low_rank::Step carry = CarryIn(segment_.write_slot, blockIdx.x);
#pragma unroll
    for (int i = 0; i < Rank; ++i) {
      carry.Key(i)[Channel(0)] = last.keys[i][Channel(0)];
      carry.Key(i)[Channel(1)] = last.keys[i][Channel(1)];
      carry.Updates(i)[Pair()] = last.updates[i][Pair()];
    }
    if (Rotates()) carry.decay[Pair()] = angle;
  }

  __device__ void WriteOutputs(int token, const Step<Rank>& step) {
    std::byte* output = batch_.output + (segment_.first_token + token) * op_.record.output_bytes;
    state_.Read(shared_.queries[token % 2], [&](int i, int row, float sum) {
      StoreFloat(op_.record.fp32_output ? DType::kFp32 : Type(),
                 fmaf(skip_, step.updates[i][row], sum), output,
                 (i * gridDim.x + blockIdx.x) * kValueDim + row);
    });
  }

  const Batch& batch_;
  const OperatorView& op_;
  const HeadGrid& grid_;
  Shared<Rank>& shared_;
  const Segment& segment_;
  float dt_bias_;
  float skip_;                 // D.
  float2 biases_[Rank];        // Of the thread's pair.
  float value_weights_[Rank];  // Of the thread's value.
  float angle_ = 0;  // The angle of the thread's pair, after the last token that was staged.
  State<Rank> state_;
};

// On Hopper. The code for older GPUs needs a few more registers.
constexpr int kResidentBlocks = 4;
#if __CUDA_ARCH__ >= 900
constexpr int kLeastResidentBlocks = kResidentBlocks;
#else
constexpr int kLeastResidentBlocks = kResidentBlocks - 1;
#endif

template <int Rank>
__global__ void __launch_bounds__(kThreads, kLeastResidentBlocks)
    Advance(const __grid_constant__ Batch batch, const __grid_constant__ HeadGrid grid) {
  __shared__ __align__(16) std::byte memory[sizeof(Shared<Rank>)];
  Head<Rank>(batch, grid, *reinterpret_cast<Shared<Rank>*>(memory)).Advance();
}

}  // namespace
}  // namespace mamba3

bool IsPublishedMamba3(const OperatorSpec& spec) {
  return IsTrapezoidal(spec.family) && spec.dtype != DType::kFp32 &&
         spec.key_dim == mamba3::kKeyDim && spec.value_dim == mamba3::kValueDim &&
         (spec.mimo_rank == 0 || spec.mimo_rank == mamba3::kMimoRank);
}

cudaError_t LaunchMamba3(const Batch& batch, cudaStream_t stream) {
  const auto kernel =
      batch.op.slot.rank == 1 ? mamba3::Advance<1> : mamba3::Advance<mamba3::kMimoRank>;
  return LaunchHeadGrid(kernel, mamba3::kThreads, mamba3::kResidentBlocks, batch, stream);
}

}  // namespace rondo::cuda
