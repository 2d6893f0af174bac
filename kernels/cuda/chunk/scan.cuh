// A scanning warpgroup, which does the work that depends on the state, one chunk after another.
// kernel.cuh has the legend. It holds 64 rows of state in fp32 accumulators from the first chunk to
// the last. Every product is transposed, with rows of V down and tokens across, so that the state
// and the updates feed the next product straight from registers.
//
// The steps are ordered so that arithmetic runs beside a product, and each vector is loaded before
// that product starts, as far as the registers allow. See BeginProducts.
#pragma once

#include "kernels/cuda/chunk/rwkv7.cuh"
#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/chunk/store.cuh"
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
    // The shuffle keeps it in a register. Loading it again would queue behind the products.
    const auto output_dtype = static_cast<DType>(__shfl_sync(
        ~0U, static_cast<int>(batch_.op.record.fp32_output ? DType::kFp32 : batch_.op.spec.dtype),
        0));
    const bool is_fp32 = T::kOutputs && output_dtype == DType::kFp32;

    // The inner loop leaves out the rare stores. Jumping over them would miss the instruction
    // cache.
    for (int chunk = 0; chunk * kTile < tokens_;) {
      Accumulator output;
      float* checkpoint;
      do {
        Stage<T>& stage = shared.StageOf(chunk);
        StageSync& sync = shared.SyncOf(chunk);
        output = {};
        Advance(shared, chunk, skip, output);
        if (T::kOutputs && !is_fp32) StageOutput(output_dtype, output, stage.values[band_]);
        checkpoint = T::kOutputs ? sync.checkpoint : nullptr;
        WaitProducts(state_);
        sync.consumed.arrive();
        ++chunk;
      } while (!is_fp32 && checkpoint == nullptr && chunk * kTile < tokens_);
      if (is_fp32) StoreFp32Output<T>(batch_, task_, NoHoist(chunk - 1), band_, output);
      StoreState(checkpoint);
    }
    StoreState(task_.final);
  }

 private:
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

  // `rows` are the block's rows in a slot, or null.
  __device__ __forceinline__ void StoreState(float* rows) {
    if (rows == nullptr) return;
    if constexpr (T::kTrapezoid) carry_.Store(batch_.op, task_, rows);
    const unsigned thread = NoHoist(Thread());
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

  // V^T.
  __device__ __forceinline__ Operand LoadValues(Stage<T>& stage) const {
    if (!T::kOutputs && task_.transition_row >= 0) return {};
    return LoadTransposed(stage.values[band_]);
  }

  // If the head has a single decay: exp(G_C), and each token's decay to the chunk's end.
  __device__ __forceinline__ float LoadHeadDecay(const Stage<T>& stage) const {
    return T::kChannelDecay ? 1 : stage.chunk_decay[head_];
  }
  __device__ __forceinline__ ColumnValues LoadUpdateScales(const Stage<T>& stage) const {
    return T::kChannelDecay ? ColumnValues{} : LoadColumns(stage.heads[head_].update_scale);
  }

  __device__ __forceinline__ void DecayState(const Stage<T>& stage, float head_decay) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (T::kChannelDecay) {
        ScaleColumns(state_[half], stage.chunk_decay + half * kTile);
      } else {
#pragma unroll
        for (float2& pair : state_[half].pairs) pair = pair * head_decay;
      }
    }
    ComputeNow(state_);
  }

  // Starts S += U^T K.
  __device__ __forceinline__ void AddToState(Stage<T>& stage, const Operand& decayed) {
    Multiply(state_, decayed, stage.keys);
    if constexpr (T::kDelta && T::kChannelDecay) Multiply(state_, decayed, stage.key_remainders);
    CommitProducts();
  }

  // Starts O += U^T P^T.
  __device__ __forceinline__ void AddToOutput(Stage<T>& stage, const Operand& updates,
                                              Accumulator& output) {
    MultiplyTransposed(output, updates, stage.scores[head_], Write::kAdd);
    CommitProducts();
  }

  // Waits for a chunk and scans it. `output` is then complete, but the state's product may still be
  // running.
  __device__ __forceinline__ void Advance(Shared<T>& shared, int chunk, float skip,
                                          Accumulator& output) {
    Stage<T>& stage = shared.StageOf(chunk);
    const auto await_stage = [&] { shared.SyncOf(chunk).prepared.wait(shared.ParityOf(chunk)); };
    if constexpr (T::kTrapezoid) {
      await_stage();
      carry_.Exchange(tokens_ - chunk * kTile, stage, state_);
    }
    // Except in `mamba3`, rounding the state needs nothing from the stage, so it comes before the
    // wait.
    Operand state[T::kKeyPanels];
#pragma unroll
    for (int i = 0; i < T::kKeyPanels; ++i) state[i] = Round(state_[i]);
    if (!T::kTrapezoid) await_stage();
    if constexpr (T::kErases) {
      AdvanceRwkv7(stage, state[0], state_[0], output);
    } else if constexpr (T::kDelta) {
      AdvanceDelta(stage, state, output);
    } else {
      AdvanceAdditive(stage, state, skip, output);
    }
  }

  // Scans a chunk without the delta rule. `state` is the incoming state as an operand.
  __device__ __forceinline__ void AdvanceAdditive(Stage<T>& stage, Operand (&state)[2], float skip,
                                                  Accumulator& output) {
    // Nothing is pending, but ptxas cannot tell that the state is free to be decayed below.
    WaitProducts(state_);
    Operand values = LoadValues(stage);
    const ColumnValues update_scales = LoadUpdateScales(stage);
    const float head_decay = LoadHeadDecay(stage);
    if constexpr (T::kOutputs) {
      FenceSchedule();
      BeginProducts(state);
      MultiplyTransposed(output, state, stage.queries);
      CommitProducts();
      FenceSchedule();
    }
    DecayState(stage, head_decay);
    Operand scaled;
    Operand& decayed = T::kChannelDecay ? values : scaled;
    const auto decay_values = [&] {
#pragma unroll
      for (int p = 0; p < kPairs; ++p) scaled[p] = ScalePacked(values[p], update_scales[p]);
      ComputeNow(decayed);
    };
    if constexpr (!T::kOutputs) {
      decay_values();
      BeginProducts(decayed, state_);
      AddToState(stage, decayed);
    } else {
      // Whether there are registers to do this while S Q^T runs.
      constexpr bool kHasRoom = T::kBands == 1 && !T::kTrapezoid;
      if (kHasRoom) decay_values();
      FenceSchedule();
      WaitProducts(output);
      if (!kHasRoom) decay_values();
      const ColumnValues query_scales = T::kChannelDecay
                                            ? SameInAllColumns(batch_.op.spec.q_scale)
                                            : LoadColumns(stage.heads[head_].query_scale);
      FenceSchedule();
      BeginProducts(decayed, state_);
      AddToState(stage, decayed);
      FenceSchedule();
      ScaleColumns(output, query_scales);
      if constexpr (!T::kChannelDecay) {
        // Explicit, or each instantiation could fuse a different one of the two multiplications.
#pragma unroll
        for (int p = 0; p < kPairs; ++p) {
          const float2 x = Unpack(values[p]);
          output.pairs[p] = {fmaf(x.x, skip, output.pairs[p].x),
                             fmaf(x.y, skip, output.pairs[p].y)};
        }
      }
      BeginProducts(output);
      AddToOutput(stage, values, output);
      WaitProducts(output, state_);
    }
  }

  // Scans a chunk with the delta rule. `predicted` is S K^T, and `residuals` is W = V - (K exp G)
  // S^T, transposed.
  __device__ __forceinline__ void AdvanceDelta(Stage<T>& stage, Operand (&state)[2],
                                               Accumulator& output) {
    const HeadVectors& vectors = stage.heads[0];
    // Only `gdn` in a block of one band has the registers for S K^T and S Q^T at once.
    constexpr bool kReadsTogether = T::kOutputs && T::kBands == 1 && !T::kChannelDecay;
    // Otherwise S Q^T is the product that hides the decay of the state.
    constexpr bool kDecaysEarly = T::kOutputs && !kReadsTogether && !T::kChannelDecay;
    Accumulator own_accumulator;
    Accumulator& predicted = kReadsTogether ? own_accumulator : output;
    const auto read_with_queries = [&] {
      if constexpr (T::kOutputs) MultiplyTransposed(output, state, stage.queries);
      CommitProducts();
    };

    Operand residuals = LoadValues(stage);
    ColumnValues key_scales;
    if (!T::kFewRegisters) key_scales = LoadColumns(vectors.key_scale);
    FenceSchedule();
    BeginProducts(state);
    MultiplyTransposed(predicted, state, stage.reading_keys());
    CommitProducts();
    if constexpr (kReadsTogether) read_with_queries();
    FenceSchedule();
    WaitProducts<kReadsTogether ? 1 : 0>(predicted);
    if (T::kFewRegisters) key_scales = LoadColumns(vectors.key_scale);
    residuals = MakeOperand(
        [&](int p) { return Unpack(residuals[p]) - predicted.pairs[p] * key_scales[p]; });
    ComputeNow(residuals);

    const float head_decay = LoadHeadDecay(stage);
    const bool keys_repeat = stage.keys_repeat;
    ColumnValues query_scales = {};
    if constexpr (T::kOutputs && !kReadsTogether) {
      query_scales = LoadColumns(vectors.query_scale);
      FenceSchedule();
      BeginProducts(residuals);
      read_with_queries();
      FenceSchedule();
      if (kDecaysEarly) DecayState(stage, head_decay);
    }
    FenceSchedule();
    WaitProducts(output, state_);
    if (kReadsTogether) query_scales = LoadColumns(vectors.query_scale);

    Accumulator updates;
    ColumnValues update_scales;
    if (!kDecaysEarly) update_scales = LoadUpdateScales(stage);
    if (!kDecaysEarly) FenceSchedule();
    BeginProducts(residuals);
    MultiplyTriangle(updates, residuals, stage.inverse.terms[0], Write::kReplace);
    MultiplyTriangle(updates, residuals, stage.inverse.terms[1], Write::kAdd);
    CommitProducts();
    FenceSchedule();
    ScaleColumns(output, query_scales);
    if (T::kOutputs) ComputeNow(output);
    if (kDecaysEarly) update_scales = LoadUpdateScales(stage);  // Registers are free only now.
    if (!kDecaysEarly && !T::kChannelDecay) DecayState(stage, head_decay);
    FenceSchedule();
    WaitProducts(updates);

    if (T::kChannelDecay) DecayState(stage, head_decay);
    Operand rounded = {};
    Operand scaled = {};
    Operand& decayed = T::kChannelDecay ? rounded : scaled;
    if (keys_repeat) {
      ApplyRepeatedUpdates(stage, residuals, updates, output);
    } else {
      rounded = Round(updates);
      scaled = MakeOperand([&](int p) { return updates.pairs[p] * update_scales[p]; });
    }
    constexpr bool kAppliesNorms = T::kOutputs && !T::kChannelDecay;
    ColumnValues query_norms;
    if constexpr (kAppliesNorms) {
      query_norms = LoadColumns(stage.query_norms);
      FenceSchedule();
    }
    if constexpr (T::kOutputs) {
      BeginProducts(decayed, state_, rounded, output);
      AddToOutput(stage, rounded, output);
    } else {
      BeginProducts(decayed, state_);
    }
    AddToState(stage, decayed);
    if (T::kOutputs) WaitProducts<1>(output);
    if (kAppliesNorms) ScaleColumns(output, query_norms);
  }

  // Updates the outputs and the state of a chunk whose keys repeat (repeats.cuh). The caller still
  // runs its own products, on zeros: if it branched around those, ptxas would serialise all wgmma
  // instructions. Each product here is waited for at once, to save registers.
  __device__ __forceinline__ void ApplyRepeatedUpdates(Stage<T>& stage, Operand& residuals,
                                                       Accumulator& updates, Accumulator& output) {
    if constexpr (T::kOutputs) {
      BeginProducts(residuals, output);
      AddToOutput(stage, residuals, output);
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
