// The token-by-token kernel: decode for every shape, and prefill where no chunk scan applies.
//
// It runs `kda`, `gdn`, `gla`, `simple_gla` and `ssd`. A head's state is value_dim x key_dim. For
// each of its rows s, with vectors q, k and a (the decay) of key_dim channels, and a scalar v:
//
//   s = s * a      u = beta * (v - [delta rule] s . k)      s = s + u * k      output = s . q
//
// q and k stay as they arrived; their norms go into u and the output, which are scalars.
//
// Work. A block takes a band of rows of one head of one segment, and holds it in registers. A few
// lanes share kRows rows, with 16 columns of each. The block reads the base state, replays the
// journal (kernels/slot.h), runs the tokens, and then writes either a base state or, far more
// often, only the new entries.
//
// Precision. All arithmetic is fp32. The order of a row's sums depends on key_dim alone.
#include <cuda_pipeline_primitives.h>

#include <type_traits>
#include <variant>

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/key_heads.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/look_ahead.cuh"
#include "kernels/cuda/output_norm.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/state_tile.cuh"
#include "kernels/gates.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kQuads = 4;  // float4s of a row in a thread.
constexpr int kGroup = 4;  // Tokens staged in shared memory at a time.

// How a block covers its band. An `Exact` tiling is for 16-bit inputs, a key_dim that fills its
// columns and a value_dim that its bands divide, and so checks no bounds.
template <int RowLanes, int Rows, bool Exact = false>
struct Tiling {
  static constexpr int kRowLanes = RowLanes;
  static constexpr int kRows = Rows;  // In each thread.
  static constexpr bool kExact = Exact;
  static constexpr bool kShort = Rows < 4;  // Only used if the whole grid is resident at once.
  static constexpr int kColumns = RowLanes * kQuads * 4;
  static constexpr int kBandRows = kThreads / RowLanes * Rows;
  static constexpr int kResidentBlocks = Exact ? 4 : 3;
  static_assert(kColumns % kThreads == 0 && kBandRows + kGroup <= kThreads);
};

template <bool Delta, bool ChannelDecay, typename Tiling>
struct Traits : Tiling {
  static constexpr bool kDelta = Delta;
  static constexpr bool kChannelDecay = ChannelDecay;
  static constexpr int kDecays = ChannelDecay ? Tiling::kColumns : 4;
  static constexpr bool kMayNormalize = Tiling::kExact && !ChannelDecay;
};

// What the host works out so that no block has to divide.
struct GridConstants {
  KeyHeadMap key_heads;
  LookAhead look_ahead;
  unsigned first_wave;  // How many blocks are resident at once.
};

// A journal entry, or a token on its way to becoming one. Columns past key_dim hold zeros.
template <typename T>
struct alignas(16) Step {
  float key[T::kColumns];
  float decay[T::kDecays];
  float update[T::kBandRows];  // For a new token, this holds v instead of u.
};

template <typename T>
struct Shared {
  Step<T> journal[kJournalSteps];
  Step<T> tokens[kGroup];
  float queries[kGroup][T::kColumns];
  float betas[kGroup];
  float skip;  // D of `ssd`.
  std::conditional_t<T::kMayNormalize, BandNorm<T::kBandRows>, std::monostate> norm;
};

// A thread's share of a group of tokens, as loaded. Only a token's scalar thread has head_g, beta
// and skip.
struct Inputs {
  uint32_t q[kGroup];
  uint32_t k[kGroup];
  uint32_t g[kGroup];
  uint32_t v[kGroup];
  uint32_t head_g;
  uint32_t beta;
  float skip;
  GateParameters gate;
};

// A thread's columns of one row, or of a vector that runs along the rows.
using RowPart = float[kQuads * 4];

__device__ __forceinline__ void Spread(float4 quad, float* to) {
  to[0] = quad.x;
  to[1] = quad.y;
  to[2] = quad.z;
  to[3] = quad.w;
}

template <typename T>
class Band {
 public:
  __device__ Band(const Batch& batch, const OutputNorm& norm, const GridConstants& grid,
                  Shared<T>& shared)
      : batch_(batch),
        op_(batch.op),
        norm_(norm),
        grid_(grid),
        shared_(shared),
        segment_(batch.SegmentAt(blockIdx.z)),
        head_(blockIdx.y),
        key_head_(grid.key_heads.Of(blockIdx.y)),
        first_row_(blockIdx.x * T::kBandRows) {}

  __device__ void Advance() {
    // The first wave of blocks has its states ready before the previous kernel ends.
    const bool early =
        batch_.overlaps &&
        (T::kShort || blockIdx.z * gridDim.x * gridDim.y + BandIndex() < grid_.first_wave);
    if (T::kShort && early) AdmitSuccessor();
    if (T::kShort && threadIdx.x == 0) Prefetch(segment_, BandIndex());
    WithNorm([&](auto& norm) { norm.Start(norm_, segment_, FirstOutput()); });
    // Loads return in order. So unless the block is early, the inputs go first, since they need
    // arithmetic before they are used.
    Inputs inputs = {};
    if (!early) inputs = AwaitInputs();
    LoadBaseState();
    FetchJournal();
    if (T::kExact && !T::kShort && threadIdx.x == kThreads / 2) {
      const auto [segment, band] = grid_.look_ahead.From(batch_, blockIdx.z, BandIndex());
      Prefetch(segment, band);
    }
    if (!early) StageGroup(0, inputs);
    __pipeline_wait_prior(0);
    __syncthreads();

    for (int entry = 0; entry < segment_.journal_length; ++entry) Replay(shared_.journal[entry]);
    if (segment_.persist == Persist::kStateThenEntries) StoreBaseState();
    if (early) {
      StageGroup(0, AwaitInputs());
      __syncthreads();
    }
    for (int token = 0; token < segment_.num_tokens; ++token) {
      if (token % kGroup == 0) {
        if (token > 0) {
          __syncthreads();
          StageGroup(token, FetchInputs(token, threadIdx.x));
          __syncthreads();
        }
        if (segment_.persist != Persist::kState && first_row_ == 0) RecordKeysAndDecays(token);
      }
      TakeStep(token);
    }
    if (segment_.persist == Persist::kState) StoreBaseState();
    WithNorm([&](auto& norm) { norm.Finish(norm_, batch_, segment_, FirstOutput()); });
  }

 private:
  static constexpr int kRows = T::kRows;

  __device__ int FirstOutput() const { return head_ * op_.spec.value_dim + first_row_; }
  __device__ bool Normalizes() const { return T::kMayNormalize && norm_.weight != nullptr; }

  template <typename Use>
  __device__ void WithNorm([[maybe_unused]] Use use) {
    if constexpr (T::kMayNormalize) {
      if (Normalizes()) use(shared_.norm);
    }
  }

  // Loads the first group of tokens, once the previous kernel has written them.
  __device__ Inputs AwaitInputs() {
    if (batch_.overlaps) AwaitPredecessor();
    const Inputs inputs = FetchInputs(0, threadIdx.x);
    WithNorm([&](auto& norm) { norm.FetchGates(norm_, batch_, segment_, FirstOutput()); });
    return inputs;
  }

  // The thread's first row within the band, and the first column of one of its quads.
  static __device__ int Row() { return threadIdx.x / T::kRowLanes * kRows; }
  static __device__ int Column(int quad) {
    return (quad * T::kRowLanes + threadIdx.x % T::kRowLanes) * 4;
  }

  __device__ int Pitch() const { return T::kExact ? T::kColumns : op_.slot.pitch; }
  __device__ int KeyDim() const { return T::kExact ? T::kColumns : op_.spec.key_dim; }
  __device__ bool HasRow(int row) const {
    return T::kExact || first_row_ + row < op_.spec.value_dim;
  }
  __device__ DType Type() const {
    if (T::kExact) return Assume16Bit(op_.spec.dtype);
    return op_.spec.dtype;
  }

  static __device__ void Read(const float* vector, RowPart& part) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      Spread(*reinterpret_cast<const float4*>(vector + Column(quad)), part + quad * 4);
    }
  }

  // Every lane of the row gets the same bits.
  static __device__ float Dot(const RowPart& a, const RowPart& b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kQuads * 4; ++i) sum = __fmaf_rn(a[i], b[i], sum);
#pragma unroll
    for (int lanes = 1; lanes < T::kRowLanes; lanes *= 2) sum += __shfl_xor_sync(~0U, sum, lanes);
    return sum;
  }

  // Calls visit(quad in memory, quad in registers) for the part of the band that exists.
  template <typename Visit>
  __device__ void ForEachQuad(Slot slot, Visit visit) {
    const int row = first_row_ + Row();
    const int pitch = Pitch();
    float* rows = StateIn(batch_.pool, slot) + (int64_t{head_} * op_.spec.value_dim + row) * pitch;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        if (HasRow(Row() + r) && (T::kExact || Column(quad) < pitch)) {
          visit(reinterpret_cast<float4*>(rows + r * pitch + Column(quad)), state_[r] + quad * 4);
        }
      }
    }
  }

  __device__ void LoadBaseState() {
    if (segment_.read_slot == kNoSlot) return;
    ForEachQuad(segment_.read_slot, [](const float4* from, float* s) { Spread(*from, s); });
  }

  __device__ void StoreBaseState() {
    ForEachQuad(segment_.write_slot, [](float4* to, const float* s) {
      StoreStreaming({s[0], s[1], s[2], s[3]}, &to->x);
    });
  }

  // The index of the block's band among all the bands of its segment.
  static __device__ unsigned BandIndex() { return blockIdx.y * gridDim.x + blockIdx.x; }

  // Asks the L2 cache for a band of an exact tiling.
  __device__ void Prefetch(const Segment& segment, unsigned band) const {
    constexpr int kBandFloats = T::kBandRows * T::kColumns;
    if (segment.read_slot == kNoSlot) return;
    PrefetchRangeToL2(StateIn(batch_.pool, segment.read_slot) + int64_t{band} * kBandFloats,
                      kBandFloats);
  }

  // The parts of a journal entry in a slot.
  __device__ float* EntryPart(Slot slot, int64_t part, int head, int entry, int size) const {
    const int index = (segment_.journal_start + entry) & (op_.slot.ring - 1);
    return StateIn(batch_.pool, slot) + part + int64_t{head * op_.slot.ring + index} * size;
  }
  __device__ float* Key(Slot slot, int entry) const {
    return EntryPart(slot, op_.slot.keys, key_head_, entry, Pitch());
  }
  __device__ float* Decay(Slot slot, int entry) const {
    return EntryPart(slot, op_.slot.decays, head_, entry, T::kChannelDecay ? Pitch() : 1);
  }
  __device__ float* Updates(Slot slot, int entry) const {
    return EntryPart(slot, op_.slot.updates, head_, entry, op_.spec.value_dim) + first_row_;
  }

  template <typename Unit>
  static __device__ void Fetch(float* to, const float* from, bool exists) {
    if (exists) {
      __pipeline_memcpy_async(to, from, sizeof(Unit));
    } else {
      *reinterpret_cast<Unit*>(to) = {};
    }
  }

  // Starts to copy the journal to shared memory. Each warp takes whole entries.
  __device__ void FetchJournal() {
    const Slot slot = segment_.read_slot;
    const int lane = threadIdx.x % 32;
    for (int entry = threadIdx.x / 32; entry < segment_.journal_length; entry += kThreads / 32) {
      Step<T>& step = shared_.journal[entry];
      const float* key = Key(slot, entry);
      const float* decay = Decay(slot, entry);
      const float* updates = Updates(slot, entry);
      for (int c = lane * 4; c < T::kColumns; c += 32 * 4) {
        Fetch<float4>(step.key + c, key + c, c < Pitch());
        if (T::kChannelDecay) Fetch<float4>(step.decay + c, decay + c, c < Pitch());
      }
      if (!T::kChannelDecay && lane == 0) Fetch<float>(step.decay, decay, true);
      for (int r = lane; r < T::kBandRows; r += 32) {
        Fetch<float>(step.update + r, updates + r, HasRow(r));
      }
    }
    __pipeline_commit();
  }

  // Writes the keys and decays of the group that starts at `first` to the journal. Each warp takes
  // one token. TakeStep writes the updates.
  __device__ void RecordKeysAndDecays(int first) {
    static_assert(kGroup == kThreads / 32);
    const int token = first + threadIdx.x / 32;
    if (token >= segment_.num_tokens) return;
    const bool leads_key_head = blockIdx.y * op_.spec.key_heads == key_head_ * gridDim.y;
    const Step<T>& step = shared_.tokens[threadIdx.x / 32];
    float* key = Key(segment_.write_slot, segment_.journal_length + token);
    float* decay = Decay(segment_.write_slot, segment_.journal_length + token);
    const auto copy = [](float* to, const float* from) {
      *reinterpret_cast<float4*>(to) = *reinterpret_cast<const float4*>(from);
    };
    for (int c = threadIdx.x % 32 * 4; c < Pitch(); c += 32 * 4) {
      if (leads_key_head) copy(key + c, step.key + c);
      if (T::kChannelDecay) copy(decay + c, step.decay + c);
    }
    if (!T::kChannelDecay && threadIdx.x % 32 == 0) *decay = step.decay[0];
  }

  // The last threads of the block also take the scalars of one token each.
  static __device__ int ScalarToken(int column) {
    return column < kThreads ? kThreads - 1 - column : kGroup;
  }

  // One column of q, k and g, and the row of v with the same number, for the group from `first` on.
  __device__ Inputs FetchInputs(int first, int column) const {
    const RecordLayout& layout = op_.record;
    const int count = min(kGroup, segment_.num_tokens - first);
    const std::byte* records = batch_.input + (segment_.first_token + first) * layout.input_bytes;
    const bool has_column = T::kExact || column < KeyDim();
    const int key_index = key_head_ * KeyDim() + column;
    const int gate_index = head_ * KeyDim() + column;
    const int value_index = head_ * op_.spec.value_dim + first_row_ + column;

    Inputs inputs = {};
    if (ScalarToken(column) < count) {
      const std::byte* record = records + ScalarToken(column) * layout.input_bytes;
      if (T::kDelta) inputs.beta = LoadBits(Type(), record + layout.beta, head_);
      if (!T::kChannelDecay) {
        inputs.head_g = LoadBits(Type(), record + layout.gate, head_);
        inputs.gate = LoadGateParameters(op_, head_, head_);
        if (!T::kDelta && IsStateSpace(op_.spec.family)) inputs.skip = op_.d[head_];
      }
    }
    if (T::kChannelDecay && has_column) inputs.gate = LoadGateParameters(op_, head_, gate_index);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (i >= count) break;
      const std::byte* record = records + i * layout.input_bytes;
      if (has_column) {
        inputs.q[i] = LoadBits(Type(), record + layout.query, key_index);
        inputs.k[i] = LoadBits(Type(), record + layout.key, key_index);
        if (T::kChannelDecay) inputs.g[i] = LoadBits(Type(), record + layout.gate, gate_index);
      }
      if (column < T::kBandRows && HasRow(column)) {
        inputs.v[i] = LoadBits(Type(), record + layout.value, value_index);
      }
    }
    return inputs;
  }

  __device__ void StageInputs(int first, int column, const Inputs& inputs) {
    const OperatorSpec& spec = op_.spec;
    const int count = min(kGroup, segment_.num_tokens - first);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (i >= count) break;
      Step<T>& step = shared_.tokens[i];
      shared_.queries[i][column] = ToFloat(Type(), inputs.q[i]);
      step.key[column] = ToFloat(Type(), inputs.k[i]);
      if (column < T::kBandRows) step.update[column] = ToFloat(Type(), inputs.v[i]);
      if constexpr (T::kChannelDecay) {
        step.decay[column] = expf(LogDecay(spec, inputs.gate, ToFloat(Type(), inputs.g[i])));
      }
    }

    const int token = ScalarToken(column);
    if (token >= count) return;
    const float beta = ToFloat(Type(), inputs.beta);
    if constexpr (T::kChannelDecay) {
      shared_.betas[token] = Beta(spec, beta);
    } else {
      const HeadGates gates = GatesOfHead(spec, inputs.gate, ToFloat(Type(), inputs.head_g), beta);
      shared_.tokens[token].decay[0] = expf(gates.log_decay);
      shared_.betas[token] = gates.beta;
      if (token == 0) shared_.skip = inputs.skip;
    }
  }

  // Fills shared memory with a group of tokens, given the inputs of the thread's first column.
  __device__ void StageGroup(int first, const Inputs& inputs) {
    StageInputs(first, threadIdx.x, inputs);
#pragma unroll 1
    for (int skipped = kThreads; skipped < T::kColumns; skipped += kThreads) {
      const int column = skipped + threadIdx.x;
      StageInputs(first, column, FetchInputs(first, column));
    }
  }

  // Replay and TakeStep change the state only through these two. Their roundings are explicit, so
  // that a replayed step has the bits of the original one.
  __device__ void ApplyDecay(const Step<T>& step) {
    RowPart decay;
    if constexpr (T::kChannelDecay) Read(step.decay, decay);
#pragma unroll
    for (int i = 0; i < kQuads * 4; ++i) {
      const float factor = T::kChannelDecay ? decay[i] : step.decay[0];
#pragma unroll
      for (RowPart& row : state_) row[i] = __fmul_rn(row[i], factor);
    }
  }

  __device__ void ApplyUpdate(const RowPart& key, const float (&update)[kRows]) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kQuads * 4; ++i)
        state_[r][i] = __fmaf_rn(key[i], update[r], state_[r][i]);
    }
  }

  __device__ void Replay(const Step<T>& step) {
    ApplyDecay(step);
    RowPart key;
    Read(step.key, key);
    float update[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) update[r] = step.update[Row() + r];
    ApplyUpdate(key, update);
  }

  __device__ void TakeStep(int token) {
    const Step<T>& step = shared_.tokens[token % kGroup];
    ApplyDecay(step);

    RowPart part;
    Read(step.key, part);
    const float key_norm = T::kDelta ? InverseNorm(Dot(part, part)) : 1;
    const float weight = shared_.betas[token % kGroup] * key_norm;
    float update[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float value = step.update[Row() + r];
      update[r] = weight * (T::kDelta ? __fmaf_rn(-key_norm, Dot(state_[r], part), value) : value);
    }
    ApplyUpdate(part, update);

    // Lane r of a row's lanes writes the results of row r.
    Read(shared_.queries[token % kGroup], part);
    const int mine = threadIdx.x % T::kRowLanes;
    float output = 0;
    float my_update = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float sum = Dot(state_[r], part);
      if (r == mine) output = sum, my_update = update[r];
    }
    output *= T::kDelta ? op_.spec.q_scale * InverseNorm(Dot(part, part)) : op_.spec.q_scale;

    const int row = Row() + mine;
    if (mine >= kRows || !HasRow(row)) return;
    if (!T::kDelta && !T::kChannelDecay) output = __fmaf_rn(shared_.skip, step.update[row], output);
    WithNorm([&](auto& norm) { norm.Put(token, row, output); });
    if (!Normalizes()) {
      StoreFloat(op_.record.fp32_output ? DType::kFp32 : Type(), output,
                 batch_.output + (segment_.first_token + token) * op_.record.output_bytes,
                 FirstOutput() + row);
    }
    if (segment_.persist != Persist::kState) {
      Updates(segment_.write_slot, segment_.journal_length + token)[row] = my_update;
    }
  }

  const Batch& batch_;
  const OperatorView& op_;
  const OutputNorm& norm_;
  const GridConstants& grid_;
  Shared<T>& shared_;
  const Segment segment_;
  const int head_;
  const int key_head_;
  const int first_row_;
  RowPart state_[kRows] = {};
};

template <typename T>
__global__ void __launch_bounds__(kThreads, T::kResidentBlocks)
    Recurrent(const __grid_constant__ Batch batch, const __grid_constant__ OutputNorm norm,
              const __grid_constant__ GridConstants grid) {
  extern __shared__ __align__(16) std::byte memory[];
  Band<T>(batch, norm, grid, *reinterpret_cast<Shared<T>*>(memory)).Advance();
}

template <typename T>
cudaError_t Launch(const Batch& batch, const OutputNorm& norm, cudaStream_t stream) {
  constexpr int kBytes = sizeof(Shared<T>);
  static_assert(kBytes <= kPortableSharedBytes);
  if constexpr (kBytes > 48 * 1024) {
    const cudaError_t error = SetSharedLimit(Recurrent<T>, kBytes);
    if (error != cudaSuccess) return error;
  }
  const OperatorSpec& spec = batch.op.spec;
  const dim3 grid(CeilDiv(spec.value_dim, T::kBandRows), spec.value_heads, batch.num_segments);
  const GridConstants constants = {
      .key_heads = KeyHeadMap::For(spec),
      .look_ahead = LookAhead::For(batch.gpu, grid.x * grid.y),
      .first_wave = static_cast<unsigned>(T::kResidentBlocks * batch.gpu.multiprocessors)};
  return LaunchKernel(Recurrent<T>,
                      {.grid = grid,
                       .block = kThreads,
                       .shared_bytes = kBytes,
                       .stream = stream,
                       .overlaps = batch.overlaps,
                       .cluster = norm.weight != nullptr && norm.deferred.parts == 0 ? grid.x : 0},
                      batch, norm, constants);
}

// The tilings for published shapes, with bands of 64 and of 32 rows.
using Tall = Tiling<8, 4, true>;
using Short = Tiling<8, 2, true>;

bool IsExact(const OperatorSpec& spec) {
  return spec.dtype != DType::kFp32 && spec.key_dim == Tall::kColumns &&
         spec.value_dim % Tall::kBandRows == 0;
}

template <bool Delta, bool ChannelDecay>
cudaError_t LaunchFamily(const Batch& batch, const OutputNorm& norm, cudaStream_t stream) {
  const auto launch = [&]<typename Tiling>(Tiling /*tiling*/) {
    return Launch<Traits<Delta, ChannelDecay, Tiling>>(batch, norm, stream);
  };
  const OperatorSpec& spec = batch.op.spec;
  if (IsExact(spec)) {
    // Short bands repeat more of the work on keys and gates, but finish sooner if they are all
    // resident at once.
    const int64_t blocks = batch.num_segments * batch.op.slot.rows / Short::kBandRows;
    return blocks <= 4 * batch.gpu.multiprocessors ? launch(Short{}) : launch(Tall{});
  }
  static_assert(Tiling<32, 4>::kColumns == kMaxHeadDim);
  if (spec.key_dim <= Tiling<8, 4>::kColumns) return launch(Tiling<8, 4>{});
  if (spec.key_dim <= Tiling<16, 4>::kColumns) return launch(Tiling<16, 4>{});
  return launch(Tiling<32, 4>{});
}

}  // namespace

bool HasOutputNorm(const OperatorSpec& spec, const Gpu& gpu) {
  return gpu.compute_capability == 90 && IsExact(spec) && IsLinearAttention(spec.family) &&
         !HasChannelDecay(spec.family) && !HasLowRankUpdate(spec.family);
}

cudaError_t LaunchRecurrent(const Batch& batch, cudaStream_t stream) {
  return LaunchRecurrent(batch, OutputNorm{}, stream);
}

cudaError_t LaunchRecurrent(const Batch& batch, const OutputNorm& norm, cudaStream_t stream) {
  const Family family = batch.op.spec.family;
  if (HasVectorState(family)) return LaunchDiagonal(batch, stream);
  if (HasElementDecay(family)) return LaunchSelectiveScan(batch, stream);
  if (HasLowRankUpdate(family)) return LaunchLowRank(batch, stream);
  if (HasDeltaRule(family)) {
    return HasChannelDecay(family) ? LaunchFamily<true, true>(batch, norm, stream)
                                   : LaunchFamily<true, false>(batch, norm, stream);
  }
  return HasChannelDecay(family) ? LaunchFamily<false, true>(batch, norm, stream)
                                 : LaunchFamily<false, false>(batch, norm, stream);
}

}  // namespace rondo::cuda
