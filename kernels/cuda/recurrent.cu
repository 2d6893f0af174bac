// The fused token-by-token kernel: decode for every shape, and prefill where no chunk scan applies.
//
// Recurrence, for each row s of a head's state (q, k and the decay a run along the row):
//
//   s = s * a      u = beta * (v - [delta rule] s . k)      s = s + u * k      output = s . q
//
// q and k stay as they arrived; their norms go into u and the output, which are scalars.
//
// Work. A block takes a band of rows of one head of one segment, and holds it in registers. A few
// lanes share kRows rows, with 16 columns of each. The block reads the checkpoint, replays the
// journal (kernels/slot.h), runs the tokens, and then writes either a checkpoint or, far more often,
// only the new entries. Time goes to reading state, so those loads are issued before anything else.
//
// Precision. All arithmetic is fp32. The order of a row's sums depends on key_dim alone.
#include <cuda_pipeline_primitives.h>

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/gates.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kQuads = 4;    // float4s of a row in a thread.
constexpr int kGroup = kMaxDecodeTokens;  // Tokens staged in shared memory at a time.

template <bool Delta, bool ChannelDecay, int RowLanes, int Rows>
struct Traits {
  static constexpr bool kDelta = Delta;
  static constexpr bool kChannelDecay = ChannelDecay;
  static constexpr int kRowLanes = RowLanes;
  static constexpr int kRows = Rows;  // Of a thread.
  static constexpr int kColumns = RowLanes * kQuads * 4;
  static constexpr int kBandRows = kThreads / RowLanes * Rows;
  static constexpr int kDecays = ChannelDecay ? kColumns : 4;
  static_assert(kColumns % kThreads == 0 && kBandRows + kGroup <= kThreads);
};

// A journal entry, or a token on its way to becoming one. Columns past key_dim hold zeros.
template <typename T>
struct alignas(16) Step {
  float key[T::kColumns];
  float decay[T::kDecays];
  float update[T::kBandRows];  // Of a token, its values.
};

template <typename T>
struct Shared {
  Step<T> journal[kJournalSteps];
  Step<T> tokens[kGroup];
  float queries[kGroup][T::kColumns];
  float betas[kGroup];
};

// A thread's columns of one row, or of a vector that runs along the rows.
using Strip = float[kQuads * 4];

__device__ __forceinline__ void Spread(float4 quad, float* to) {
  to[0] = quad.x;
  to[1] = quad.y;
  to[2] = quad.z;
  to[3] = quad.w;
}

template <typename T>
class Band {
 public:
  __device__ Band(const Batch& batch, Shared<T>& shared)
      : batch_(batch), op_(batch.op), shared_(shared) {
    const int bands = CeilDiv(op_.spec.value_dim, T::kBandRows);
    const unsigned head_index = blockIdx.x / bands;
    segment_ = batch.segments[head_index / op_.spec.value_heads];
    head_ = head_index % op_.spec.value_heads;
    first_row_ = blockIdx.x % bands * T::kBandRows;
    const unsigned group_size = op_.spec.value_heads / op_.spec.key_heads;
    key_head_ = head_ / group_size;
    leads_key_head_ = head_ % group_size == 0;
  }

  __device__ void Advance() {
    LoadCheckpoint();
    FetchJournal();
    StageTokens(0);
    __pipeline_wait_prior(0);
    __syncthreads();

    for (int entry = 0; entry < segment_.journal_length; ++entry) Replay(shared_.journal[entry]);
    if (segment_.persist == Persist::kStateThenEntries) StoreCheckpoint();
    for (int token = 0; token < segment_.num_tokens; ++token) {
      if (token > 0 && token % kGroup == 0) {
        __syncthreads();
        StageTokens(token);
        __syncthreads();
      }
      TakeStep(token);
    }
    if (segment_.persist == Persist::kState) {
      StoreCheckpoint();
    } else if (first_row_ == 0) {
      RecordKeysAndDecays();
    }
  }

 private:
  static constexpr int kRows = T::kRows;

  // The thread's first row within the band, and the first column of one of its quads.
  static __device__ int Row() { return threadIdx.x / T::kRowLanes * kRows; }
  static __device__ int Column(int quad) {
    return (quad * T::kRowLanes + threadIdx.x % T::kRowLanes) * 4;
  }

  static __device__ void Read(const float* vector, Strip& strip) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      Spread(*reinterpret_cast<const float4*>(vector + Column(quad)), strip + quad * 4);
    }
  }

  // Every lane of the row gets the same bits.
  static __device__ float Dot(const Strip& a, const Strip& b) {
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
    const int pitch = op_.slot.pitch;
    float* rows = StateIn(batch_.pool, slot) + (int64_t{head_} * op_.spec.value_dim + row) * pitch;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        if (row + r < op_.spec.value_dim && Column(quad) < pitch) {
          visit(reinterpret_cast<float4*>(rows + r * pitch + Column(quad)), state_[r] + quad * 4);
        }
      }
    }
  }

  __device__ void LoadCheckpoint() {
    if (segment_.read_slot == kNoSlot) return;
    ForEachQuad(segment_.read_slot, [](const float4* from, float* s) { Spread(*from, s); });
  }

  __device__ void StoreCheckpoint() {
    ForEachQuad(segment_.write_slot,
                [](float4* to, const float* s) { *to = {s[0], s[1], s[2], s[3]}; });
  }

  // The parts of a journal entry in a slot.
  __device__ float* EntryPart(Slot slot, int64_t part, int head, int entry, int size) const {
    const int index = (segment_.journal_start + entry) & (op_.slot.ring - 1);
    return StateIn(batch_.pool, slot) + part + int64_t{head * op_.slot.ring + index} * size;
  }
  __device__ float* Key(Slot slot, int entry) const {
    return EntryPart(slot, op_.slot.keys, key_head_, entry, op_.slot.pitch);
  }
  __device__ float* Decay(Slot slot, int entry) const {
    return EntryPart(slot, op_.slot.decays, head_, entry, T::kChannelDecay ? op_.slot.pitch : 1);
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

  // A warp an entry.
  __device__ void FetchJournal() {
    const Slot slot = segment_.read_slot;
    const int lane = threadIdx.x % 32;
    for (int entry = threadIdx.x / 32; entry < segment_.journal_length; entry += kThreads / 32) {
      Step<T>& step = shared_.journal[entry];
      const float* key = Key(slot, entry);
      const float* decay = Decay(slot, entry);
      const float* updates = Updates(slot, entry);
      for (int c = lane * 4; c < T::kColumns; c += 32 * 4) {
        Fetch<float4>(step.key + c, key + c, c < op_.slot.pitch);
        if (T::kChannelDecay) Fetch<float4>(step.decay + c, decay + c, c < op_.slot.pitch);
      }
      if (!T::kChannelDecay && lane == 0) Fetch<float>(step.decay, decay, true);
      for (int r = lane; r < T::kBandRows; r += 32) {
        Fetch<float>(step.update + r, updates + r, first_row_ + r < op_.spec.value_dim);
      }
    }
    __pipeline_commit();
  }

  __device__ void RecordKeysAndDecays() {
    for (int token = threadIdx.x / 32; token < segment_.num_tokens; token += kThreads / 32) {
      const Step<T>& step = shared_.tokens[token];
      float* key = Key(segment_.write_slot, segment_.journal_length + token);
      float* decay = Decay(segment_.write_slot, segment_.journal_length + token);
      const auto copy = [](float* to, const float* from) {
        *reinterpret_cast<float4*>(to) = *reinterpret_cast<const float4*>(from);
      };
      for (int c = threadIdx.x % 32 * 4; c < op_.slot.pitch; c += 32 * 4) {
        if (leads_key_head_) copy(key + c, step.key + c);
        if (T::kChannelDecay) copy(decay + c, step.decay + c);
      }
      if (!T::kChannelDecay && threadIdx.x % 32 == 0) *decay = step.decay[0];
    }
  }

  // Fills shared memory with the group of tokens that starts at `first`.
  __device__ void StageTokens(int first) {
    const int count = min(kGroup, segment_.num_tokens - first);
    const std::byte* records = batch_.input + (segment_.first_token + first) * op_.record.input_bytes;
    const OperatorSpec& spec = op_.spec;

    // The last threads take a token's scalars each. Their loads overlap those of the vectors.
    const int token = kThreads - 1 - threadIdx.x;
    const std::byte* record = records + token * op_.record.input_bytes;
    uint32_t g = 0;
    uint32_t beta = 0;
    GateParameters gate;
    if (token < count) {
      if (T::kDelta) beta = LoadBits(spec.dtype, record + op_.record.beta, head_);
      if (!T::kChannelDecay) {
        g = LoadBits(spec.dtype, record + op_.record.gate, head_);
        gate = LoadGateParameters(op_, head_, head_);
      }
    }

#pragma unroll 1
    for (int column = threadIdx.x; column < T::kColumns; column += kThreads) {
      StageColumn(records, count, column);
    }

    if (token >= count) return;
    if constexpr (T::kChannelDecay) {
      shared_.betas[token] = Beta(spec, ToFloat(spec.dtype, beta));
    } else {
      const HeadGates gates = GatesOfHead(spec, gate, ToFloat(spec.dtype, g), ToFloat(spec.dtype, beta));
      shared_.tokens[token].decay[0] = expf(gates.log_decay);
      shared_.betas[token] = gates.beta;
    }
  }

  // One column of q, k and the decay, and the row of v with the same number, for `count` tokens.
  __device__ void StageColumn(const std::byte* records, int count, int column) {
    constexpr int kInFlight = 4;
    const OperatorSpec& spec = op_.spec;
    const RecordLayout& layout = op_.record;
    const bool has_column = column < spec.key_dim;
    const bool has_row = column < T::kBandRows && first_row_ + column < spec.value_dim;
    const int key_index = key_head_ * spec.key_dim + column;
    const int gate_index = head_ * spec.key_dim + column;
    const int value_index = head_ * spec.value_dim + first_row_ + column;
    GateParameters gate;
    if (T::kChannelDecay && has_column) gate = LoadGateParameters(op_, head_, gate_index);

#pragma unroll 1
    for (int first = 0; first < count; first += kInFlight) {
      struct {
        uint32_t q, k, g, v;
      } bits[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i >= count) break;
        const std::byte* record = records + (first + i) * layout.input_bytes;
        if (has_column) {
          bits[i].q = LoadBits(spec.dtype, record + layout.query, key_index);
          bits[i].k = LoadBits(spec.dtype, record + layout.key, key_index);
          if (T::kChannelDecay) bits[i].g = LoadBits(spec.dtype, record + layout.gate, gate_index);
        }
        if (has_row) bits[i].v = LoadBits(spec.dtype, record + layout.value, value_index);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i >= count) break;
        Step<T>& step = shared_.tokens[first + i];
        shared_.queries[first + i][column] = ToFloat(spec.dtype, bits[i].q);
        step.key[column] = ToFloat(spec.dtype, bits[i].k);
        if (column < T::kBandRows) step.update[column] = ToFloat(spec.dtype, bits[i].v);
        if constexpr (T::kChannelDecay) {
          step.decay[column] = expf(LogDecay(spec, gate, ToFloat(spec.dtype, bits[i].g)));
        }
      }
    }
  }

  // Replay and TakeStep change the state through these two alone, which the compiler may not fuse.
  __device__ void ApplyDecay(const Step<T>& step) {
    Strip decay;
    if constexpr (T::kChannelDecay) Read(step.decay, decay);
#pragma unroll
    for (int i = 0; i < kQuads * 4; ++i) {
      const float factor = T::kChannelDecay ? decay[i] : step.decay[0];
#pragma unroll
      for (Strip& row : state_) row[i] = __fmul_rn(row[i], factor);
    }
  }

  __device__ void ApplyUpdate(const Strip& key, const float (&update)[kRows]) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kQuads * 4; ++i) state_[r][i] = __fmaf_rn(key[i], update[r], state_[r][i]);
    }
  }

  __device__ void Replay(const Step<T>& step) {
    ApplyDecay(step);
    Strip key;
    Read(step.key, key);
    float update[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) update[r] = step.update[Row() + r];
    ApplyUpdate(key, update);
  }

  __device__ void TakeStep(int token) {
    const Step<T>& step = shared_.tokens[token % kGroup];
    ApplyDecay(step);

    Strip strip;
    Read(step.key, strip);
    const float key_norm = T::kDelta ? InverseNorm(Dot(strip, strip)) : 1;
    const float weight = shared_.betas[token % kGroup] * key_norm;
    float update[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float value = step.update[Row() + r];
      update[r] = weight * (T::kDelta ? __fmaf_rn(-key_norm, Dot(state_[r], strip), value) : value);
    }
    ApplyUpdate(strip, update);

    // Lane r of a row's lanes writes the results of row r.
    Read(shared_.queries[token % kGroup], strip);
    const int mine = threadIdx.x % T::kRowLanes;
    float output = 0;
    float my_update = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float sum = Dot(state_[r], strip);
      if (r == mine) output = sum, my_update = update[r];
    }
    output *= T::kDelta ? op_.spec.q_scale * InverseNorm(Dot(strip, strip)) : op_.spec.q_scale;

    const int row = Row() + mine;
    if (mine >= kRows || first_row_ + row >= op_.spec.value_dim) return;
    if (!T::kDelta && op_.spec.family == Family::kSsd) {
      output = __fmaf_rn(__ldg(op_.d + head_), step.update[row], output);
    }
    StoreFloat(op_.spec.dtype, output,
               batch_.output + (segment_.first_token + token) * op_.record.output_bytes,
               head_ * op_.spec.value_dim + first_row_ + row);
    if (segment_.persist != Persist::kState) {
      Updates(segment_.write_slot, segment_.journal_length + token)[row] = my_update;
    }
  }

  const Batch& batch_;
  const OperatorView& op_;
  Shared<T>& shared_;
  Segment segment_;
  int head_;
  int key_head_;
  int first_row_;
  bool leads_key_head_;
  Strip state_[kRows] = {};
};

template <typename T>
__global__ void __launch_bounds__(kThreads, T::kRows == 4 ? 4 : T::kRows == 2 ? 6 : 8) Recurrent(const __grid_constant__ Batch batch) {
  extern __shared__ __align__(16) std::byte memory[];
  Band<T>(batch, *reinterpret_cast<Shared<T>*>(memory)).Advance();
}

template <typename T>
cudaError_t Launch(const Batch& batch, cudaStream_t stream) {
  constexpr int kBytes = sizeof(Shared<T>);
  static_assert(kBytes <= 99 * 1024, "the most that sm_86 gives a block");
  if constexpr (kBytes > 48 * 1024) {
    const cudaError_t error =
        cudaFuncSetAttribute(Recurrent<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
    if (error != cudaSuccess) return error;
  }
  const OperatorSpec& spec = batch.op.spec;
  const int blocks = batch.num_segments * spec.value_heads * CeilDiv(spec.value_dim, T::kBandRows);
  Recurrent<T><<<blocks, kThreads, kBytes, stream>>>(batch);
  return cudaGetLastError();
}

template <bool Delta, bool ChannelDecay>
cudaError_t LaunchForKeyDim(const Batch& batch, cudaStream_t stream) {
  static_assert(Traits<Delta, ChannelDecay, 32, 4>::kColumns == kMaxHeadDim);
  if (batch.op.spec.key_dim <= 128) return Launch<Traits<Delta, ChannelDecay, 8, 4>>(batch, stream);
  if (batch.op.spec.key_dim <= 256) return Launch<Traits<Delta, ChannelDecay, 16, 4>>(batch, stream);
  return Launch<Traits<Delta, ChannelDecay, 32, 4>>(batch, stream);
}

}  // namespace

cudaError_t LaunchRecurrent(const Batch& batch, cudaStream_t stream) {
  switch (batch.op.spec.family) {
    case Family::kKda:
      return LaunchForKeyDim<true, true>(batch, stream);
    case Family::kGdn:
      return LaunchForKeyDim<true, false>(batch, stream);
    case Family::kGla:
      return LaunchForKeyDim<false, true>(batch, stream);
    case Family::kSimpleGla:
    case Family::kSsd:
      return LaunchForKeyDim<false, false>(batch, stream);
    case Family::kDiagonal:
      return LaunchDiagonal(batch, stream);
  }
  return cudaErrorInvalidValue;
}

}  // namespace rondo::cuda
