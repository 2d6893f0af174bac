// What `mamba3` adds to the chunk scan of `ssd`, once rotary.cuh has rotated its queries and keys.
//
// The trapezoid rule changes only weights: token j counts with lambda_j dt_j in its own output, and
// gains (1 - lambda_{j+1}) dt_{j+1} in later ones. For a chunk's last token, the next chunk adds
// that second part to the state before it starts. So the state and the carry at the end of every
// chunk are those that a slot holds, and slices change no bit.
//
// In the multi-input form a chunk's 64 rows are 16 tokens of four ranks. A token's rows have no
// decay between them, and all see each other. Any rank that the layer lacks has values of zero.
#pragma once

#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/quick_gates.cuh"

namespace rondo::cuda::chunk {

// The carry is what a head keeps beside its state: the last token's keys and values, and the
// angles. This finds it in the slot that has the head's state at `rows`.
template <typename Float>
struct CarryInSlot {
  __device__ CarryInSlot(const OperatorView& op, const Task& task, Float* rows) {
    Float* slot = rows - task.first_row * op.slot.pitch;
    keys = slot + op.slot.last_keys + task.head * op.slot.rank * op.slot.pitch;
    values = slot + op.slot.last_values + task.first_row * op.slot.rank;
    angles = slot + op.slot.angles + task.head * op.spec.angles;
  }

  Float* keys;
  Float* values;
  Float* angles;
};

// Finds P from Q K^T.
template <typename T>
__device__ __forceinline__ Operand WeighScores(float q_scale, const Accumulator& scores,
                                               const Stage<T>& stage) {
  const HeadVectors& vectors = stage.heads[0];
  const int first_distance = NoHoist(PairRow(0) / T::kRank - PairColumn(0) / T::kRank);
  return MakeOperand([&](int p) {
    const float row = vectors.log_decay[PairRow(p)];
    const float2 columns = AtColumns(vectors.log_decay, p);
    const float2 later =
        AtColumns(vectors.beta, p) * float2{Exp2(row - columns.x), Exp2(row - columns.y)};
    const auto weigh = [&](int column, float score, float weight) {
      const float own_score = T::kRank == 1 ? stage.trapezoid.own_score[PairRow(p)] : score;
      const float own = own_score * stage.trapezoid.own_weight[PairRow(p)];
      // From the column's token to the row's.
      const int distance = first_distance + (p % 2 - p / 2) * 8 / T::kRank - column / T::kRank;
      return distance > 0 ? score * weight : distance == 0 ? own : 0;
    };
    const float2 pair = scores.pairs[p];
    return float2{weigh(0, pair.x, later.x), weigh(1, pair.y, later.y)} * q_scale;
  });
}

// Finds P from the queries and keys that the warpgroup has just stored.
template <typename T>
__device__ __forceinline__ void PrepareTrapezoid(float q_scale, Stage<T>& stage) {
  FenceAsync();
  SyncWarpgroup();
  Accumulator scores;
  BeginProducts();
  MultiplyTransposed(scores, stage.queries, stage.keys);
  CommitProducts();
  WaitProducts(scores);
  Store(WeighScores(q_scale, scores, stage), stage.scores[0]);
}

// The scan's copy of the carry. Thread i has element i of each vector.
template <typename T>
class Carry {
 public:
  __device__ __forceinline__ void Load(const OperatorView& op, const Task& task,
                                       const float* rows) {
    ForEachPart(op, task, rows, [](float& mine, const float& stored) { mine = stored; });
  }

  __device__ __forceinline__ void Store(const OperatorView& op, const Task& task, float* rows) {
    ForEachPart(op, task, rows, [](float mine, float& stored) { stored = mine; });
  }

  // Adds the second part of the previous chunk's last token to the state, and replaces the carry
  // with this chunk's. The segment has `rows` left from the chunk's start.
  __device__ __forceinline__ void Exchange(int rows, Stage<T>& stage, Accumulator (&state)[2]) {
    TrapezoidVectors& vectors = stage.trapezoid;
    const unsigned thread = NoHoist(Thread());
    const int last = min(rows, kTile) - T::kRank;
#pragma unroll
    for (int rank = 0; rank < T::kRank; ++rank) {
      vectors.last_keys[rank][thread] = RoundToTf32(keys_[rank]);
      keys_[rank] = Unpack(stage.keys[thread / kTile].BitsAt(last + rank, thread % kTile)).x;
      if (thread >= kBandRows) continue;
      vectors.last_values[rank][thread] = RoundToTf32(values_[rank] * vectors.last_weight);
      values_[rank] = Unpack(stage.values[0].BitsAt(last + rank, thread)).x;
    }
    angle_ = vectors.angles[thread % kTile];
    SyncWarpgroup();

    // The product's inner dimension is the rank.
    const bool exists = Lane() % 4 < T::kRank;
    const int rank = Lane() % T::kRank;
    const uint32_t top = exists ? vectors.last_values[rank][PairRow(0)] : 0;
    const uint32_t bottom = exists ? vectors.last_values[rank][PairRow(1)] : 0;
#pragma unroll
    for (int p = 0; p < 2 * kPairs; p += 2) {
      float2* sum = &state[p / kPairs].pairs[p % kPairs];
      cute::SM80_16x8x4_F32TF32TF32F32_TN::fma(sum[0].x, sum[0].y, sum[1].x, sum[1].y, top, bottom,
                                               vectors.last_keys[rank][p * 4 + Lane() / 4],
                                               sum[0].x, sum[0].y, sum[1].x, sum[1].y);
    }
  }

 private:
  template <typename Float, typename Visit>
  __device__ __forceinline__ void ForEachPart(const OperatorView& op, const Task& task, Float* rows,
                                              Visit visit) {
    const CarryInSlot carry(op, task, rows);
    const int thread = NoHoist(Thread());
#pragma unroll
    for (int rank = 0; rank < T::kRank; ++rank) {
      if (rank >= op.slot.rank) break;
      if (thread < op.slot.pitch) visit(keys_[rank], carry.keys[rank * op.slot.pitch + thread]);
      if (thread < kBandRows) visit(values_[rank], carry.values[rank * kBandRows + thread]);
    }
    if (thread < op.spec.angles) visit(angle_, carry.angles[thread]);
  }

  float keys_[T::kRank] = {};
  float values_[T::kRank] = {};
  float angle_ = 0;
};

}  // namespace rondo::cuda::chunk
