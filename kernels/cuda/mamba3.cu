// `mamba3` with K = 128, V = 64 and 16-bit inputs, single-input or of rank 4, token by token.
// kernels/low_rank.h has the recurrence.
//
// Work. A block takes one head of one segment, and holds its state in registers. It copies the
// carry and the journal to shared memory. The whole block then turns each token into a step there:
// a thread has one pair of channels, of the keys or of the queries, and keeps that pair's angle.
// Every load of a decode step is issued before any is needed.
//
// Precision. All arithmetic is fp32.
#include <cuda_pipeline_primitives.h>

#include "kernels/cuda/head_grid.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/published_shapes.h"
#include "kernels/cuda/state_tile.cuh"
#include "kernels/cuda/team.cuh"
#include "kernels/low_rank.h"

namespace rondo::cuda {
namespace {

constexpr int kKeyDim = 128;
constexpr int kValueDim = 64;
constexpr int kPairs = kKeyDim / 2;
constexpr int kThreads = 2 * kPairs;
constexpr int kWarps = kThreads / WarpTeam::kSize;
constexpr int kMimoRank = 4;
// A token is staged while other threads may still be applying the one before it, which also reads
// its own predecessor.
constexpr int kTokenSteps = 3;

using Tile = StateTile<kThreads, 8, 4, 4, true>;
static_assert(Tile::kColumns == kKeyDim && Tile::kBandRows == kValueDim);

template <int Rank>
struct alignas(16) Step {
  float keys[Rank][kKeyDim];
  float updates[Rank][kValueDim];
  float weights[kNumTrapezoidWeights];
};

template <int Rank>
struct Shared {
  Step<Rank> journal[1 + kJournalSteps];  // The carry, and then the entries.
  Step<Rank> tokens[kTokenSteps];
  float queries[2][Rank][kKeyDim];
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
      : batch_(batch),
        op_(batch.op),
        grid_(grid),
        shared_(shared),
        segment_(batch.SegmentAt(blockIdx.y)) {}

  __device__ void Advance() {
    const bool early = grid_.starts_early;
    if (early) AdmitSuccessor();
    // Loads return in order. The inputs go first, since they need arithmetic before they are used.
    Inputs<Rank> inputs = {};
    if (!early) inputs = AwaitInputs();
    LoadParameters();
    FetchJournal();
    if (segment_.read_slot != kNoSlot) tile_.Load(BaseState(segment_.read_slot));
    const float angle_before = angle_;
    if (!early) StageToken(0, inputs);
    __pipeline_wait_prior(0);
    __syncthreads();

    const Step<Rank>* last = shared_.journal;
#pragma unroll 1
    for (int entry = 0; entry < segment_.journal_length; ++entry, ++last) Apply(last[0], last[1]);
    if (segment_.persist == Persist::kStateThenEntries) Store(*last, angle_before);
    if (early) inputs = AwaitInputs();
    for (int token = 0; token < segment_.num_tokens; ++token) {
      if (early || token > 0) {
        StageToken(token, inputs);
        __syncthreads();
      }
      inputs = Fetch(token + 1);
      const Step<Rank>& step = shared_.tokens[token % kTokenSteps];
      Apply(*last, step);
      WriteOutputs(token, step);
      last = &step;
    }
    if (segment_.persist == Persist::kState) Store(*last, angle_);
  }

 private:
  static __device__ int Lane() { return WarpTeam::Member(); }
  static __device__ int Pair() { return threadIdx.x % kPairs; }
  static __device__ int Channel(int side) {
    return Rank == 1 ? 2 * Pair() + side : Pair() + side * kPairs;
  }
  // The first half of the block stages the keys, and a value each. The second stages the queries,
  // and its last thread the weights.
  static __device__ bool HasKeys() { return threadIdx.x < kPairs; }
  static __device__ bool HasWeights() { return threadIdx.x == kThreads - 1; }
  static_assert(kPairs == kValueDim);

  __device__ bool Rotates() const { return Pair() < op_.spec.angles; }

  __device__ DType Type() const { return Assume16Bit(op_.spec.dtype); }

  __device__ float* BaseState(Slot slot) const {
    return StateIn(batch_.pool, slot) + int64_t{blockIdx.x} * kValueDim * kKeyDim;
  }

  // Entry -1 is the carry, whose `decay` has the angles and no weights.
  __device__ low_rank::Step StepIn(Slot slot, int entry) const {
    const SlotLayout& layout = op_.slot;
    float* floats = StateIn(batch_.pool, slot);
    const int head = blockIdx.x;
    const int ring = entry < 0 ? 1 : layout.ring;
    const int place = (segment_.journal_start + entry) & (ring - 1);
    const int64_t first = head * Rank * ring + place;
    return {
        .keys = floats + (entry < 0 ? layout.last_keys : layout.keys) + first * kKeyDim,
        .decay = floats + (entry < 0 ? layout.angles + head * op_.spec.angles
                                     : layout.decays + (head * ring + place) * layout.decay_pitch),
        .updates = floats + (entry < 0 ? layout.last_values : layout.updates) + first * kValueDim,
        .key_stride = ring * kKeyDim,
        .update_stride = ring * kValueDim};
  }

  __device__ void LoadParameters() {
    dt_bias_ = op_.dt_bias[blockIdx.x];
    skip_ = op_.d[blockIdx.x];
    if constexpr (Rank == 1) LoadBiases(0, biases_);
    if (segment_.read_slot != kNoSlot && Rotates()) {
      angle_ = StepIn(segment_.read_slot, segment_.journal_length - 1).decay[Pair()];
    }
  }

  __device__ void LoadBiases(int i, float (&biases)[2]) const {
    const float* all = (HasKeys() ? op_.b_bias : op_.c_bias) + (blockIdx.x * Rank + i) * kKeyDim;
    biases[0] = all[Channel(0)];
    biases[1] = all[Channel(1)];
  }

  // Each warp copies whole entries to shared memory, starting with the carry.
  __device__ void FetchJournal() {
    if (segment_.read_slot == kNoSlot) {
      for (int i = 0; i < Rank; ++i) {
        shared_.journal[0].keys[i][threadIdx.x] = 0;
        if (HasKeys()) shared_.journal[0].updates[i][Pair()] = 0;
      }
      return;
    }
    const int first = Lane() * kFloatsPerVector;
#pragma unroll 1
    for (int entry = threadIdx.x / WarpTeam::kSize - 1; entry < segment_.journal_length;
         entry += kWarps) {
      const low_rank::Step from = StepIn(segment_.read_slot, entry);
      Step<Rank>& to = shared_.journal[1 + entry];
#pragma unroll
      for (int i = 0; i < Rank; ++i) {
        __pipeline_memcpy_async(to.keys[i] + first, from.Key(i) + first, sizeof(float4));
        if (first < kValueDim) {
          __pipeline_memcpy_async(to.updates[i] + first, from.Updates(i) + first, sizeof(float4));
        }
      }
      if (entry >= 0 && Lane() < kNumTrapezoidWeights) {
        __pipeline_memcpy_async(to.weights + Lane(), from.decay + op_.spec.angles + Lane(),
                                sizeof(float));
      }
    }
    __pipeline_commit();
  }

  // Loads the first token, once the previous kernel has written it.
  __device__ Inputs<Rank> AwaitInputs() const {
    if (batch_.overlaps) AwaitPredecessor();
    return Fetch(0);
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
    float sine = 0;
    float cosine = 1;
    if (Rotates()) {
      const float rotation = low_rank::RotationOf(ToFloat(Type(), inputs.angle), size);
      angle_ = low_rank::AddAngles(angle_, rotation);
      sincospif(angle_ * std::numbers::inv_pi_v<float>, &sine, &cosine);
    }
    if (HasWeights()) {
      low_rank::WeighStep(spec, size, ToFloat(Type(), inputs.a), ToFloat(Type(), inputs.trap),
                          step.weights);
    }

#pragma unroll
    for (int i = 0; i < Rank; ++i) {
      if constexpr (Rank > 1) LoadBiases(i, biases_);
      const float scale = HasKeys() ? 1 : spec.q_scale;
      const float x = (ToFloat(Type(), inputs.pairs[i][0]) + biases_[0]) * scale;
      const float y = (ToFloat(Type(), inputs.pairs[i][1]) + biases_[1]) * scale;
      float* vector = HasKeys() ? step.keys[i] : shared_.queries[token % 2][i];
      vector[Channel(0)] = __fmaf_rn(x, cosine, -y * sine);
      vector[Channel(1)] = __fmaf_rn(x, sine, y * cosine);
      if (!HasKeys()) continue;
      const float weight = Rank > 1 ? op_.mimo_x[(blockIdx.x * Rank + i) * kValueDim + Pair()] : 1;
      step.updates[i][Pair()] = ToFloat(Type(), inputs.x) * weight;
    }

    if (segment_.persist == Persist::kState || !(HasKeys() || HasWeights())) return;
    const low_rank::Step entry = StepIn(segment_.write_slot, segment_.journal_length + token);
    if (HasKeys()) return CopyToSlot(step, angle_, entry);
#pragma unroll
    for (int i = 0; i < kNumTrapezoidWeights; ++i) entry.decay[spec.angles + i] = step.weights[i];
  }

  // Copies the thread's share of the keys, updates and angles to a slot.
  __device__ void CopyToSlot(const Step<Rank>& step, float angle, const low_rank::Step& to) const {
#pragma unroll
    for (int i = 0; i < Rank; ++i) {
      to.Key(i)[Channel(0)] = step.keys[i][Channel(0)];
      to.Key(i)[Channel(1)] = step.keys[i][Channel(1)];
      to.Updates(i)[Pair()] = step.updates[i][Pair()];
    }
    if (Rotates()) to.decay[Pair()] = angle;
  }

  __device__ void Store(const Step<Rank>& last, float angle) {
    tile_.Store(BaseState(segment_.write_slot));
    if (HasKeys()) CopyToSlot(last, angle, StepIn(segment_.write_slot, -1));
  }

  __device__ void AddProducts(const Step<Rank>& step, float weight) {
#pragma unroll
    for (int i = 0; i < Rank; ++i) {
      tile_.AddProduct(step.keys[i], tile_.OfRows(step.updates[i]), weight);
    }
  }

  __device__ void Apply(const Step<Rank>& last, const Step<Rank>& step) {
    tile_.Decay(step.weights[kStateWeight]);
    AddProducts(last, step.weights[kLastTokenWeight]);
    AddProducts(step, step.weights[kTokenWeight]);
  }

  __device__ void WriteOutputs(int token, const Step<Rank>& step) {
    std::byte* output = batch_.output + (segment_.first_token + token) * op_.record.output_bytes;
#pragma unroll 1
    for (int i = 0; i < Rank; ++i) {
      tile_.ForEachRow(tile_.Multiply(shared_.queries[token % 2][i]), [&](int row, float sum) {
        StoreFloat(op_.record.fp32_output ? DType::kFp32 : Type(),
                   fmaf(skip_, step.updates[i][row], sum), output,
                   (i * gridDim.x + blockIdx.x) * kValueDim + row);
      });
    }
  }

  const Batch& batch_;
  const OperatorView& op_;
  const HeadGrid& grid_;
  Shared<Rank>& shared_;
  const Segment segment_;
  float dt_bias_ = 0;
  float skip_ = 0;  // D.
  float biases_[2] = {};
  float angle_ = 0;  // The angle of the thread's pair, after the last token that was staged.
  Tile tile_;
};

constexpr int ResidentBlocks(int rank) { return rank == 1 ? 4 : 3; }

template <int Rank>
__global__ void __launch_bounds__(kThreads, ResidentBlocks(Rank))
    Mamba3(const __grid_constant__ Batch batch, const __grid_constant__ HeadGrid grid) {
  __shared__ Shared<Rank> shared;
  Head<Rank>(batch, grid, shared).Advance();
}

}  // namespace

bool IsPublishedMamba3(const OperatorSpec& spec) {
  return IsTrapezoidal(spec.family) && spec.dtype != DType::kFp32 && spec.key_dim == kKeyDim &&
         spec.value_dim == kValueDim && (spec.mimo_rank == 0 || spec.mimo_rank == kMimoRank);
}

cudaError_t LaunchMamba3(const Batch& batch, cudaStream_t stream) {
  const int rank = batch.op.slot.rank;
  return LaunchHeadGrid(rank == 1 ? Mamba3<1> : Mamba3<kMimoRank>, kThreads, ResidentBlocks(rank),
                        batch, stream);
}

}  // namespace rondo::cuda
