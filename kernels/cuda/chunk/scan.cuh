// A scanning warpgroup: the serial chain. It holds 64 rows of state in fp32 accumulators from the
// first chunk to the last. Every product is transposed, with rows of V down and tokens across, so
// that the state and the updates feed the next product straight from registers.
#pragma once

#include "kernels/cuda/chunk/erase.cuh"
#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/chunk/trapezoid.cuh"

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
    const bool has_skip =
        !T::kDelta && !T::kChannelDecay && batch_.op.spec.family != Family::kSimpleGla;
    const float skip = has_skip ? batch_.op.d[task_.head + head_] : 0;

    for (int chunk = 0; chunk * kTile < tokens_; ++chunk) {
      Stage<T>& stage = shared.StageOf(chunk);
      if constexpr (T::kTrapezoid) {
        stage.prepared.wait(shared.ParityOf(chunk));
        carry_.Exchange(tokens_ - chunk * kTile, stage, state_);
      }
      // Otherwise rounding the state needs nothing from the stage, so it goes ahead of the wait.
      Operand state[T::kKeyPanels];
#pragma unroll
      for (int i = 0; i < T::kKeyPanels; ++i) state[i] = Round(state_[i]);
      if (!T::kTrapezoid) stage.prepared.wait(shared.ParityOf(chunk));
      Accumulator output = {};
      if constexpr (T::kErases) {
        AdvanceErasure(stage, state[0], state_[0], output);
      } else if constexpr (T::kDelta) {
        AdvanceDelta(stage, state, output);
      } else {
        AdvanceAdditive(stage, state, skip, output);
      }

      const auto release_stage = [&] {
        WaitProducts(state_);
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
  __device__ int pitch() const { return T::KeyDim(batch_.op.spec); }

  // Calls visit(row among the block's, column, pair of state).
  template <typename Visit>
  __device__ __forceinline__ void ForEachPair(Visit visit) {
#pragma unroll
    for (int half = 0; half < T::kKeyPanels; ++half) {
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
        if (column < pitch())
          s = *reinterpret_cast<const float2*>(initial + row * pitch() + column);
      });
      if constexpr (T::kTrapezoid) carry_.Load(batch_.op, task_, initial);
    }
  }

  // To the block's rows in a slot, unless they are null.
  __device__ __forceinline__ void StoreState(float* rows) {
    if (rows == nullptr) return;
    if constexpr (T::kTrapezoid) carry_.Store(batch_.op, task_, rows);
    const unsigned thread = Fresh(Thread());
    rows += (band_ * kTile + thread / 32 * kBlock + thread % 32 / 4) * pitch() + thread % 4 * 2;
#pragma unroll
    for (int first = 0; first < 2; ++first, rows += 8 * pitch()) {
#pragma unroll
      for (int p = first; p < T::kKeyPanels * kPairs; p += 2) {
        const int column = p / 2 * 8;
        if (column >= pitch()) break;
        *reinterpret_cast<float2*>(rows + column) = state_[p / kPairs].pairs[p % kPairs];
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

  // Starts S += U^T K.
  __device__ __forceinline__ void AddToState(Stage<T>& stage, const Operand& decayed) {
    Multiply(state_[0], decayed, stage.keys[0]);
    Multiply(state_[1], decayed, stage.keys[1]);
    if constexpr (T::kDelta && T::kChannelDecay) {
      Multiply(state_[0], decayed, stage.key_remainders[0]);
      Multiply(state_[1], decayed, stage.key_remainders[1]);
    }
    CommitProducts();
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
    AddToState(stage, decayed);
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

    if (T::kChannelDecay) DecayState(stage);
    if (stage.keys_repeat) ApplyRepeatedUpdates(stage, errors, updates, output);
    Operand rounded = Round(updates);
    Operand decayed = DecayUpdates(stage, rounded, [&](int p) { return updates.pairs[p]; });
    ApplyUpdates(stage, rounded, decayed, output);
  }

  // See repeats.cuh. Leaves no updates, so that the caller can go on as for any chunk: with two
  // ways out, the assembler would run all products one by one. The steps take turns to save
  // registers.
  __device__ __forceinline__ void ApplyRepeatedUpdates(Stage<T>& stage, Operand& errors,
                                                       Accumulator& updates, Accumulator& output) {
    if constexpr (T::kOutputs) {
      BeginProducts(errors, output);
      MultiplyTransposed(output, errors, stage.scores[0], Write::kAdd);
      CommitProducts();
      WaitProducts(output, updates);
    }
    if (!T::kChannelDecay) ScaleColumns(updates, stage.heads[0].update_scale);
#pragma unroll 1
    for (int term = 0; term < 2; ++term) {
      Operand rounded = Round(updates);
      BeginProducts(rounded, state_);
      AddToState(stage, rounded);
      WaitProducts(state_, rounded);
#pragma unroll
      for (int p = 0; p < kPairs; ++p) updates.pairs[p] = updates.pairs[p] - Unpack(rounded[p]);
    }
    updates = {};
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

  // The output of row `row` of the segment's chunks, at one of the band's rows of state.
  __device__ __forceinline__ std::byte* OutputAt(unsigned row, int state_row, int size) const {
    const int element = row % T::kRank * batch_.op.slot.rows + first_row() + state_row;
    const int token = task_.first_token + row / T::kRank;
    return batch_.output + token * batch_.op.record.output_bytes + element * size;
  }

  // How many rows have an output, of those with the rank of `row`.
  __device__ __forceinline__ int RowsLike(unsigned row) const {
    return T::kRank == 1 || row % T::kRank < batch_.op.slot.rank ? tokens_ : 0;
  }

  __device__ __forceinline__ void WriteOutput(const TokenPieces& turned, int chunk) {
    const unsigned thread = Fresh(Thread());
    int row = chunk * kTile + thread / 8;
    const int rows = RowsLike(row);
    std::byte* to = OutputAt(row, thread % 8 * 8, 2);
#pragma unroll
    for (const uint4& piece : turned.pieces) {
      if (row < rows) *reinterpret_cast<uint4*>(to) = piece;
      row += kTokensAtOnce;
      to += kTokensAtOnce / T::kRank * batch_.op.record.output_bytes;
    }
  }

  // Straight from the accumulators, where eight lanes hold 32 consecutive bytes of a token.
  __device__ __forceinline__ void WriteFp32Output(const Accumulator& output, int chunk) {
    const unsigned thread = Fresh(Thread());
    const int64_t stride = batch_.op.record.output_bytes;
    const int64_t to_next_row = T::kRank == 1 ? stride : batch_.op.slot.rows * sizeof(float);
    const int first = chunk * kTile + thread % 4 * 2;
    std::byte* to = OutputAt(first, thread / 32 * kBlock + thread % 32 / 4, sizeof(float));
#pragma unroll
    for (int p = 0; p < kPairs; p += 2, to += 8 / T::kRank * stride) {
      if (first + p * 4 < RowsLike(first)) {
        reinterpret_cast<float*>(to)[0] = output.pairs[p].x;
        reinterpret_cast<float*>(to)[8] = output.pairs[p + 1].x;
      }
      if (first + p * 4 + 1 < RowsLike(first + 1)) {
        reinterpret_cast<float*>(to + to_next_row)[0] = output.pairs[p].y;
        reinterpret_cast<float*>(to + to_next_row)[8] = output.pairs[p + 1].y;
      }
    }
  }

  const Batch& batch_;
  const Task& task_;
  const int tokens_;
  const int band_;
  const int head_;  // Among the block's heads.
  Accumulator state_[T::kKeyPanels] = {};
  Optional<T::kTrapezoid, Carry<T>> carry_;
};

}  // namespace rondo::cuda::chunk
