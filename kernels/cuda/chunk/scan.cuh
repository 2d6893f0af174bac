// A scanning warpgroup: the serial chain. It holds 64 rows of state in fp32 accumulators from the
// first chunk to the last. Every product is transposed, with rows of V down and tokens across, so
// that the state and the updates feed the next product straight from registers.
#pragma once

#include "kernels/cuda/chunk/stage.cuh"

namespace rondo::cuda::chunk {

template <typename T>
class Scanner {
 public:
  __device__ Scanner(const Batch& batch, const Task& task, int band)
      : batch_(batch), task_(task), band_(band), head_(T::kHeads == 1 ? 0 : band) {}

  __device__ __forceinline__ void Run(Shared<T>& shared) {
    const Segment& segment = task_.segment;
    if (segment.read_slot != kNoSlot) {
      ForEachPair(segment.read_slot, [](const float2* from, float2& s) { s = *from; });
    }
    const bool has_skip = !T::kDelta && !T::kChannelDecay && batch_.op.spec.family == Family::kSsd;
    const float skip = has_skip ? batch_.op.d[task_.head + head_] : 0;

    for (int chunk = 0; chunk < task_.chunks(); ++chunk) {
      Stage<T>& stage = shared.StageOf(chunk);
      // Rounding the state needs nothing from the stage, so it goes ahead of the wait.
      Operand state[2] = {Round(state_[0]), Round(state_[1])};
      stage.prepared.wait(shared.ParityOf(chunk));
      Accumulator output = {};
      if constexpr (T::kDelta) {
        AdvanceDelta(stage, state, output);
      } else {
        AdvanceAdditive(stage, state, skip, output);
      }
      WriteOutput(output, chunk, stage.values[band_]);
      FenceAsync();
      stage.consumed.arrive();
    }
    ForEachPair(segment.write_slot, [](float2* to, const float2& s) { *to = s; });
  }

 private:
  __device__ int first_row() const { return task_.first_row + band_ * kTile; }

  template <typename Visit>
  __device__ __forceinline__ void ForEachPair(Slot slot, Visit visit) {
    float* rows = StateIn(batch_.pool, slot) + int64_t{first_row()} * kKeyDim;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int p = 0; p < kPairs; ++p) {
        float* pair = rows + PairRow(p) * kKeyDim + half * kTile + PairColumn(p);
        visit(reinterpret_cast<float2*>(pair), state_[half].pairs[p]);
      }
    }
  }

  __device__ __forceinline__ void DecayState(const Stage<T>& stage) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (T::kChannelDecay) {
        ScaleColumns(state_[half], stage.chunk_decay + half * kTile);
      } else {
#pragma unroll
        for (float2& pair : state_[half].pairs) pair = pair * stage.chunk_decay[head_];
      }
    }
  }

  // O += U^T P^T and S += U^T K. `update_at` gives U's pairs.
  template <typename PairAt>
  __device__ __forceinline__ void ApplyUpdates(Stage<T>& stage, Operand& updates, PairAt update_at,
                                               Accumulator& output) {
    Operand scaled;
    if constexpr (!T::kChannelDecay) {
      const float* scales = stage.heads[head_].update_scale;
      scaled = MakeOperand([&](int p) { return update_at(p) * AtColumns(scales, p); });
    }
    Operand& decayed = T::kChannelDecay ? updates : scaled;
    BeginProducts(updates, decayed, output, state_[0], state_[1]);
    MultiplyTransposed(output, updates, stage.scores[head_], Write::kAdd);
    Multiply(state_[0], decayed, stage.keys[0]);
    Multiply(state_[1], decayed, stage.keys[1]);
    CommitProducts();
    WaitProducts(output, state_[0], state_[1]);
  }

  __device__ __forceinline__ void AdvanceAdditive(Stage<T>& stage, Operand (&state)[2], float skip,
                                                  Accumulator& output) {
    BeginProducts(state[0], state[1]);
    MultiplyTransposed(output, state, stage.queries);
    CommitProducts();
    Operand values;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) values.blocks[b] = LoadTransposedBlock(stage.values[band_], b);
    WaitProducts(output);
    DecayState(stage);

    const auto value_at = [&](int p) { return Unpack(values[p]); };
    ScaleColumns(output, stage.heads[head_].query_scale);
    if constexpr (!T::kChannelDecay) {
#pragma unroll
      for (int p = 0; p < kPairs; ++p) output.pairs[p] = output.pairs[p] + value_at(p) * skip;
    }
    ApplyUpdates(stage, values, value_at, output);
  }

  __device__ __forceinline__ void AdvanceDelta(Stage<T>& stage, Operand (&state)[2],
                                               Accumulator& output) {
    const HeadVectors& vectors = stage.heads[0];
    Accumulator& recalled = output;  // There are no registers for both.
    BeginProducts(state[0], state[1]);
    MultiplyTransposed(recalled, state, stage.reading_keys());
    CommitProducts();
    WaitProducts(recalled);

    Operand errors;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) errors.blocks[b] = LoadTransposedBlock(stage.values[band_], b);
    errors = MakeOperand([&](int p) {
      return Unpack(errors[p]) - recalled.pairs[p] * AtColumns(vectors.key_scale, p);
    });
    BeginProducts(errors);
    MultiplyTransposed(output, state, stage.queries);
    CommitProducts();
    DecayState(stage);
    WaitProducts(output, state_[0], state_[1]);

    Accumulator updates;
    BeginProducts();
    MultiplyTransposed(updates, errors, stage.inverse.terms[0], Write::kReplace);
    MultiplyTransposed(updates, errors, stage.inverse.terms[1], Write::kAdd);
    CommitProducts();
    ScaleColumns(output, vectors.query_scale);
    WaitProducts(updates);

    Operand rounded = Round(updates);
    ApplyUpdates(stage, rounded, [&](int p) { return updates.pairs[p]; }, output);
  }

  // Turns the tile round in `panel`, so that a token's 128 bytes leave together.
  __device__ __forceinline__ void WriteOutput(const Accumulator& output, int chunk, Panel& panel) {
    Operand packed;
    if (batch_.op.spec.dtype == DType::kFp16) {
#pragma unroll
      for (int p = 0; p < kPairs; ++p) packed[p] = PackFp16(output.pairs[p]);
    } else {
      packed = Round(output);
    }
    StoreTransposed(packed, panel);
    SyncWarpgroup();

    constexpr int kTokensAtOnce = kWarpgroup / 8;
    const int64_t stride = batch_.op.record.output_bytes;
    const int token = Thread() / 8;
    const int column = Thread() % 8 * 8;
    std::byte* to = batch_.output + (task_.segment.first_token + chunk * kTile + token) * stride +
                    (first_row() + column) * 2;
#pragma unroll
    for (int t = 0; t < kTile; t += kTokensAtOnce, to += kTokensAtOnce * stride) {
      const uint4 piece = panel.At(token + t, column);
      if (token + t < task_.TokensIn(chunk)) *reinterpret_cast<uint4*>(to) = piece;
    }
  }

  const Batch& batch_;
  const Task& task_;
  const int band_;
  const int head_;  // Among the block's heads.
  Accumulator state_[2] = {};
};

}  // namespace rondo::cuda::chunk
