// The first step in preparing a chunk of `mamba3`: queries and keys gain their head's biases, and
// are rotated. Each warp takes 16 rows, and its lanes share out the channels.
#pragma once

#include <numbers>

#include "kernels/cuda/chunk/stage.cuh"
#include "kernels/cuda/chunk/trapezoid.cuh"
#include "kernels/cuda/quick_gates.cuh"

namespace rondo::cuda::chunk {
namespace internal {

__device__ __forceinline__ float2 Rotated(float2 pair, float angle) {
  const float sine = __sinf(angle);
  const float cosine = __cosf(angle);
  return {pair.x * cosine - pair.y * sine, pair.x * sine + pair.y * cosine};
}

// Finds one angle at each of the warp's tokens, or zeros if there are too few angles. The raw
// inputs are in the stage's scores, a row for each token. Synchronises the warpgroup once.
template <typename T>
__device__ __forceinline__ void FindAngles(const OperatorView& op, const Task& task, int chunk,
                                           int index, Shared<T>& shared, RotaryScratch& scratch,
                                           float (&angles)[kBlock / T::kRank]) {
  constexpr int kTokens = kBlock / T::kRank;
  constexpr float kPi = std::numbers::pi_v<float>;
  Stage<T>& stage = shared.StageOf(chunk);
  index = NoHoist(index);
  const bool exists = index < op.spec.angles;
  float start = 0;
  if (exists && chunk > 0) {
    start = shared.StageOf(chunk - 1).trapezoid.angles[index];
  } else if (exists && task.initial != nullptr) {
    start = CarryInSlot(op, task, task.initial).angles[index];
  }

  const int rows = exists ? task.tokens - chunk * kTile - Warp() * kBlock : 0;
  float half_turns = 0;
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const int token = Warp() * kTokens + i;
    const float raw = UnpackInput(op.spec, stage.scores[0].BitsAt(token, index)).x;
    const float tanh = 2 * Sigmoid2(2 * kLog2E * raw) - 1;
    if (i * T::kRank < rows) half_turns += tanh * stage.trapezoid.step[token * T::kRank];
    angles[i] = half_turns;
  }
  scratch.half_turns[Warp()][index] = half_turns;
  SyncWarpgroup();
#pragma unroll
  for (int block = 0; block + 1 < kBlocks; ++block) {
    if (block < Warp()) start += kPi * scratch.half_turns[block][index];
  }
#pragma unroll
  for (float& angle : angles) angle = start + kPi * angle;
  if (Warp() == kBlocks - 1) {
    stage.trapezoid.angles[index] = remainderf(angles[kTokens - 1], 2 * kPi);
  }
}

// Two neighbouring entries of a parameter [value_heads, rank, size], or zeros past its ends.
__device__ __forceinline__ float2 LoadPair(const OperatorSpec& spec, const float* parameter,
                                           int head, int rank, int size, int first) {
  if (first >= size || rank >= spec.readouts()) return {};
  return *reinterpret_cast<const float2*>(parameter + (head * spec.readouts() + rank) * size +
                                          first);
}

// Sums each of `Count` values over the warp. The sum of value i ends in values[0] of the lanes
// whose leading bits are i.
template <int Count, int Lanes = 16>
__device__ __forceinline__ void SumEachOverWarp(float* values) {
  const bool later = (Lane() & Lanes) != 0;
  constexpr int kHalf = Count / 2;
  if (Count == 1) values[0] += __shfl_xor_sync(~0U, values[0], Lanes);
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    const float sent = later ? values[i] : values[i + kHalf];
    values[i] = (later ? values[i + kHalf] : values[i]) + __shfl_xor_sync(~0U, sent, Lanes);
  }
  if constexpr (Lanes > 1) SumEachOverWarp<std::max(kHalf, 1), Lanes / 2>(values);
}

// For single-input `mamba3`, in which an angle rotates two neighbouring channels. A lane takes one
// pair of them in each panel. Under strong decay an output is almost entirely its own token's q .
// k, so that is summed before any rounding.
template <typename T>
class SingleInputRotator {
 public:
  __device__ __forceinline__ void LoadParameters(const OperatorView& op, int head) {
#pragma unroll
    for (int i = 0; i < T::kKeyPanels; ++i) {
      const int channel = i * kTile + 2 * Lane();
      query_biases_[i] = LoadPair(op.spec, op.c_bias, head, 0, op.spec.key_dim, channel);
      key_biases_[i] = LoadPair(op.spec, op.b_bias, head, 0, op.spec.key_dim, channel);
    }
  }

  template <typename StartNextPreparer>
  __device__ __forceinline__ void Rotate(const OperatorView& op, const Task& task, int chunk,
                                         Shared<T>& shared, RotaryScratch& scratch,
                                         StartNextPreparer start_next_preparer) const {
    Stage<T>& stage = shared.StageOf(chunk);
    const bool rotates_both_panels = op.spec.angles > kTile / 2;
    float angles[kBlock] = {};
    float scores[kBlock] = {};
    const auto rotate = [&](float2 pair, int row) { return Rotated(pair, angles[row]); };
    if (rotates_both_panels) {
      FindAngles(op, task, chunk, kTile / 2 + Lane(), shared, scratch, angles);
      Rewrite(stage, 1, scores, rotate);
    }
    FindAngles(op, task, chunk, Lane(), shared, scratch, angles);
    start_next_preparer();
    Rewrite(stage, 0, scores, rotate);
    if (!rotates_both_panels)
      Rewrite(stage, 1, scores, [](float2 pair, int /*row*/) { return pair; });
    SumEachOverWarp<kBlock>(scores);
    if (Lane() % 2 == 0) stage.trapezoid.own_score[Warp() * kBlock + Lane() / 2] = scores[0];
  }

 private:
  // Replaces the lane's pairs of a panel with rotate(pair + bias, row among the warp's), and adds
  // their products to `scores`.
  template <typename RotatePair>
  __device__ __forceinline__ void Rewrite(Stage<T>& stage, int panel, float (&scores)[kBlock],
                                          RotatePair rotate) const {
    const int column = 2 * NoHoist(Lane());
    uint32_t queries[kBlock];
    uint32_t keys[kBlock];
#pragma unroll
    for (int row = 0; row < kBlock; ++row) {
      queries[row] = stage.queries[panel].PairAt(Warp() * kBlock + row, column);
      keys[row] = stage.keys[panel].PairAt(Warp() * kBlock + row, column);
    }
#pragma unroll
    for (int row = 0; row < kBlock; ++row) {
      const float2 query = Unpack(queries[row]) + query_biases_[panel];
      const float2 key = Unpack(keys[row]) + key_biases_[panel];
      scores[row] = fmaf(query.y, key.y, fmaf(query.x, key.x, scores[row]));
      stage.queries[panel].PairAt(Warp() * kBlock + row, column) = Pack(rotate(query, row));
      stage.keys[panel].PairAt(Warp() * kBlock + row, column) = Pack(rotate(key, row));
    }
  }

  float2 query_biases_[T::kKeyPanels];
  float2 key_biases_[T::kKeyPanels];
};

// For multi-input `mamba3`, in which an angle rotates a channel of each half of a key. A lane takes
// two neighbouring angles. This also spreads the values, which arrive as a row for each token, over
// the ranks.
template <typename T>
class MultiInputRotator {
 public:
  __device__ __forceinline__ void LoadParameters(const OperatorView& op, int head) {
    const OperatorSpec& spec = op.spec;
#pragma unroll
    for (int rank = 0; rank < T::kRank; ++rank) {
      value_scales_[rank] = LoadPair(spec, op.mimo_x, head, rank, kBandRows, 2 * Lane());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int channel = half * spec.key_dim / 2 + 2 * Lane();
        query_biases_[rank][half] = LoadPair(spec, op.c_bias, head, rank, spec.key_dim, channel);
        key_biases_[rank][half] = LoadPair(spec, op.b_bias, head, rank, spec.key_dim, channel);
      }
    }
  }

  template <typename StartNextPreparer>
  __device__ __forceinline__ void Rotate(const OperatorView& op, const Task& task, int chunk,
                                         Shared<T>& shared, RotaryScratch& scratch,
                                         StartNextPreparer start_next_preparer) const {
    Stage<T>& stage = shared.StageOf(chunk);
    const int first = 2 * NoHoist(Lane());
    uint32_t values[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int token = Warp() * kTokens + i;
      const bool exists = chunk * kTile + token * T::kRank < task.tokens;
      values[i] = exists ? stage.values[0].PairAt(token, first) : 0;
    }
    Angles angles;
    FindAngles(op, task, chunk, first, shared, scratch, angles[0]);
    FindAngles(op, task, chunk, first + 1, shared, scratch, angles[1]);
    start_next_preparer();
#pragma unroll
    for (int row = 0; row < kBlock; ++row) {
      stage.values[0].PairAt(Warp() * kBlock + row, first) =
          Pack(Unpack(values[row / T::kRank]) * value_scales_[row % T::kRank]);
    }
    if (const int second = first + op.spec.key_dim / 2; second < op.spec.key_dim) {
      Rewrite(stage.queries, first, second, query_biases_, angles);
      Rewrite(stage.keys, first, second, key_biases_, angles);
    }
    __syncwarp();
  }

 private:
  static constexpr int kTokens = kBlock / T::kRank;
  using Angles = float[2][kTokens];
  using Biases = float2[T::kRank][2];

  static __device__ __forceinline__ void Rewrite(Panel (&panels)[2], unsigned first,
                                                 unsigned second, const Biases& biases,
                                                 const Angles& angles) {
    const auto at = [&](int row, int half) -> uint32_t& {
      Panel& panel = panels[half == 0 ? 0 : second / kTile];
      return panel.PairAt(Warp() * kBlock + row, half == 0 ? first : second % kTile);
    };
    uint32_t pairs[kBlock][2];
#pragma unroll
    for (int row = 0; row < kBlock; ++row) {
      pairs[row][0] = at(row, 0);
      pairs[row][1] = at(row, 1);
    }
#pragma unroll
    for (int row = 0; row < kBlock; ++row) {
      const float2 x = Unpack(pairs[row][0]) + biases[row % T::kRank][0];
      const float2 y = Unpack(pairs[row][1]) + biases[row % T::kRank][1];
      const float2 even = Rotated({x.x, y.x}, angles[0][row / T::kRank]);
      const float2 odd = Rotated({x.y, y.y}, angles[1][row / T::kRank]);
      at(row, 0) = Pack({even.x, odd.x});
      at(row, 1) = Pack({even.y, odd.y});
    }
  }

  Biases query_biases_;
  Biases key_biases_;
  float2 value_scales_[T::kRank];
};

}  // namespace internal

// Rotate calls `start_next_preparer` once the next chunk can find its starting angles.
template <typename T>
using Rotator = std::conditional_t<T::kRank == 1, internal::SingleInputRotator<T>,
                                   internal::MultiInputRotator<T>>;

}  // namespace rondo::cuda::chunk
