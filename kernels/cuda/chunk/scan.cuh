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
      : batch_(batch),
        task_(task),
        tokens_(task.tokens),
        band_(band),
        head_(T::kHeads == 1 ? 0 : band) {}

  __device__ __forceinline__ void Run(Shared<T>& shared) {
    LoadState();
    const bool has_skip = !T::kDelta && !T::kChannelDecay && batch_.op.spec.family == Family::kSsd;
    const float skip = has_skip ? batch_.op.d[task_.head + head_] : 0;

    for (int chunk = 0; chunk * kTile < tokens_; ++chunk) {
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

      const auto release_stage = [&] {
        WaitProducts(state_[0], state_[1]);
        if (T::kOutputs) StoreState(stage.checkpoint);
        FenceAsync();
        stage.consumed.arrive();
      };
      if (!T::kOutputs) {
        release_stage();
      } else if (batch_.op.record.fp32_output) {
        release_stage();
        WriteFp32Output(output, Fresh(chunk));
      } else {
        const TokenPieces pieces = TurnRound(output, stage.values[band_]);
        release_stage();
        WriteOutput(pieces, chunk);
      }
    }
    StoreState(task_.final);
  }

 private:
  __device__ int first_row() const { return task_.first_row + band_ * kTile; }

  // Calls visit(row among the block's, column, pair of state).
  template <typename Visit>
  __device__ __forceinline__ void ForEachPair(Visit visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int p = 0; p < kPairs; ++p) {
        visit(band_ * kTile + PairRow(p), half * kTile + PairColumn(p), state_[half].pairs[p]);
      }
    }
  }

  __device__ __forceinline__ void LoadState() {
    if (!T::kOutputs && task_.transition_row >= 0) {
      ForEachPair([&](int row, int column, float2& s) {
        const int one = task_.transition_row + row;
        s = {column == one ? 1.0F : 0.0F, column + 1 == one ? 1.0F : 0.0F};
      });
    } else if (const float* initial = task_.initial; T::kOutputs && initial != nullptr) {
      ForEachPair([&](int row, int column, float2& s) {
        s = *reinterpret_cast<const float2*>(initial + row * kKeyDim + column);
      });
    }
  }

  // To the block's rows in a slot, unless they are null.
  __device__ __forceinline__ void StoreState(float* rows) {
    if (rows == nullptr) return;
    const unsigned thread = Fresh(Thread());
    rows += (band_ * kTile + thread / 32 * kBlock + thread % 32 / 4) * kKeyDim + thread % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int p = 0; p < kPairs; ++p) {
        *reinterpret_cast<float2*>(rows + p % 2 * 8 * kKeyDim + half * kTile + p / 2 * 8) =
            state_[half].pairs[p];
      }
    }
  }

  __device__ __forceinline__ Fragment Values(Stage<T>& stage, int block) const {
    if (!T::kOutputs && task_.transition_row >= 0) return {};
    return LoadTransposedBlock(stage.values[band_], block);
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

  // U^T as it meets K. `update_at` gives the pairs of `updates`, before any rounding.
  template <typename PairAt>
  __device__ __forceinline__ Operand DecayUpdates(const Stage<T>& stage, const Operand& updates,
                                                  PairAt update_at) const {
    if (T::kChannelDecay) return updates;
    const float* scales = stage.heads[head_].update_scale;
    return MakeOperand([&](int p) { return update_at(p) * AtColumns(scales, p); });
  }

  // Starts O += U^T P^T and S += U^T K, and waits for the first.
  __device__ __forceinline__ void ApplyUpdates(Stage<T>& stage, Operand& updates, Operand& scaled,
                                               Accumulator& output) {
    Operand& decayed = T::kChannelDecay ? updates : scaled;
    if constexpr (T::kOutputs) {
      BeginProducts(decayed, state_[0], state_[1], updates, output);
      MultiplyTransposed(output, updates, stage.scores[head_], Write::kAdd);
      CommitProducts();
    } else {
      BeginProducts(decayed, state_[0], state_[1]);
    }
    Multiply(state_[0], decayed, stage.keys[0]);
    Multiply(state_[1], decayed, stage.keys[1]);
    if constexpr (T::kDelta && T::kChannelDecay) {
      Multiply(state_[0], decayed, stage.key_remainders[0]);
      Multiply(state_[1], decayed, stage.key_remainders[1]);
    }
    CommitProducts();
    if (T::kOutputs) WaitProducts<1>(output);
  }

  __device__ __forceinline__ void AdvanceAdditive(Stage<T>& stage, Operand (&state)[2], float skip,
                                                  Accumulator& output) {
    // Only a lone band has the registers to work while the first product runs.
    constexpr bool kOverlaps = T::kOutputs && T::kBands == 1;
    if constexpr (T::kOutputs) {
      // Nothing is pending, but the assembler cannot tell that the state is free to be decayed
      // below.
      if (kOverlaps) WaitProducts(state_[0], state_[1]);
      BeginProducts(state[0], state[1]);
      MultiplyTransposed(output, state, stage.queries);
      CommitProducts();
    }
    Operand values;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) values.blocks[b] = Values(stage, b);
    const auto value_at = [&](int p) { return Unpack(values[p]); };

    if (T::kOutputs && !kOverlaps) WaitProducts(output);
    DecayState(stage);
    Operand decayed = DecayUpdates(stage, values, value_at);
    if constexpr (kOverlaps) {
      Finish(state_[0], state_[1], decayed);
      WaitProducts(output);
    }
    ScaleColumns(output, stage.heads[head_].query_scale);
    if constexpr (!T::kChannelDecay) {
#pragma unroll
      for (int p = 0; p < kPairs; ++p) output.pairs[p] = output.pairs[p] + value_at(p) * skip;
    }
    ApplyUpdates(stage, values, decayed, output);
  }

  __device__ __forceinline__ void AdvanceDelta(Stage<T>& stage, Operand (&state)[2],
                                               Accumulator& output) {
    const HeadVectors& vectors = stage.heads[0];
    // Only a lone band of `gdn` has the registers to read the state with keys and queries at once.
    constexpr bool kAtOnce = T::kOutputs && T::kBands == 1 && !T::kChannelDecay;
    Accumulator apart;
    Accumulator& recalled = kAtOnce ? apart : output;
    const auto read_with_queries = [&] {
      if constexpr (T::kOutputs) MultiplyTransposed(output, state, stage.queries);
      CommitProducts();
    };
    BeginProducts(state[0], state[1]);
    MultiplyTransposed(recalled, state, stage.reading_keys());
    CommitProducts();
    if (kAtOnce) read_with_queries();
    WaitProducts<kAtOnce ? 1 : 0>(recalled);

    Operand errors;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const Fragment values = Values(stage, b);
      errors.blocks[b] = MakeFragment([&](int p) {
        return Unpack(values.pairs[p]) -
               recalled.pairs[4 * b + p] * AtColumns(vectors.key_scale, 4 * b + p);
      });
      if (T::kBands > 1) __syncwarp();  // Loading all blocks ahead would spill.
    }
    if constexpr (T::kOutputs && !kAtOnce) {
      BeginProducts(errors);
      read_with_queries();
    }
    if (!T::kChannelDecay && !kAtOnce) DecayState(stage);
    if (T::kOutputs) WaitProducts(output, state_[0], state_[1]);

    Accumulator updates;
    BeginProducts(errors);
    MultiplyTransposed(updates, errors, stage.inverse.terms[0], Write::kReplace);
    MultiplyTransposed(updates, errors, stage.inverse.terms[1], Write::kAdd);
    CommitProducts();
    ScaleColumns(output, vectors.query_scale);
    if (kAtOnce) DecayState(stage);
    WaitProducts(updates);

    Operand rounded = Round(updates);
    if (T::kChannelDecay) DecayState(stage);
    Operand decayed = DecayUpdates(stage, rounded, [&](int p) { return updates.pairs[p]; });
    ApplyUpdates(stage, rounded, decayed, output);
  }

  // Eight threads hold a token's 128 bytes of output, so that they leave together.
  static constexpr int kTokensAtOnce = kWarpgroup / 8;
  struct TokenPieces {
    uint4 pieces[kTile / kTokensAtOnce];
  };

  __device__ __forceinline__ TokenPieces TurnRound(const Accumulator& output, Panel& panel) {
    Operand packed;
    if (batch_.op.spec.dtype == DType::kFp16) {
#pragma unroll
      for (int p = 0; p < kPairs; ++p) packed[p] = PackFp16(output.pairs[p]);
    } else {
      packed = Round(output);
    }
    StoreTransposed(packed, panel);
    SyncWarpgroup();
    const unsigned thread = Fresh(Thread());
    TokenPieces turned;
#pragma unroll
    for (int i = 0; i < kTile / kTokensAtOnce; ++i) {
      turned.pieces[i] = panel.At(i * kTokensAtOnce + thread / 8, thread % 8 * 8);
    }
    return turned;
  }

  __device__ __forceinline__ void WriteOutput(const TokenPieces& turned, int chunk) {
    const int64_t stride = batch_.op.record.output_bytes;
    const unsigned thread = Fresh(Thread());
    int token = chunk * kTile + thread / 8;
    std::byte* to =
        batch_.output + (task_.first_token + token) * stride + (first_row() + thread % 8 * 8) * 2;
#pragma unroll
    for (const uint4& piece : turned.pieces) {
      if (token < tokens_) *reinterpret_cast<uint4*>(to) = piece;
      token += kTokensAtOnce;
      to += kTokensAtOnce * stride;
    }
  }

  // Straight from the accumulators, where eight lanes hold 32 consecutive bytes of a token.
  __device__ __forceinline__ void WriteFp32Output(const Accumulator& output, int chunk) {
    const unsigned thread = Fresh(Thread());
    const int64_t stride = batch_.op.record.output_bytes;
    const int first = chunk * kTile + thread % 4 * 2;
    std::byte* to = batch_.output + (task_.first_token + first) * stride +
                    (first_row() + thread / 32 * kBlock + thread % 32 / 4) * sizeof(float);
#pragma unroll
    for (int p = 0; p < kPairs; p += 2, to += 8 * stride) {
      if (first + p * 4 < tokens_) {
        reinterpret_cast<float*>(to)[0] = output.pairs[p].x;
        reinterpret_cast<float*>(to)[8] = output.pairs[p + 1].x;
      }
      if (first + p * 4 + 1 < tokens_) {
        reinterpret_cast<float*>(to + stride)[0] = output.pairs[p].y;
        reinterpret_cast<float*>(to + stride)[8] = output.pairs[p + 1].y;
      }
    }
  }

  const Batch& batch_;
  const Task& task_;
  const int tokens_;
  const int band_;
  const int head_;  // Among the block's heads.
  Accumulator state_[2] = {};
};

}  // namespace rondo::cuda::chunk
