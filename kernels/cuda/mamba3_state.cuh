// A head's state for mamba3.cu, in the registers of a block, and the steps that change it. Every
// rounding is explicit, so that a replayed step has the bits of the original one.
#pragma once

#include "kernels/cuda/mma/trade.cuh"
#include "kernels/cuda/mma/warp.cuh"
#include "kernels/cuda/state_tile.cuh"

namespace rondo::cuda::mamba3 {

inline constexpr int kKeyDim = 128;
inline constexpr int kValueDim = 64;
inline constexpr int kPairs = kKeyDim / 2;
inline constexpr int kThreads = 128;
inline constexpr int kMimoRank = 4;

// Keys or queries in shared memory. The padding, here and below, spreads the ranks over the banks.
template <int Rank>
using Vectors = float[Rank][kKeyDim + 4];

template <int Rank>
struct alignas(16) Step {
  Vectors<Rank> keys;
  float updates[Rank][kValueDim + 8];
  float angles[kPairs];
  float weights[kNumTrapezoidWeights];
};

template <int Rank>
class State;

// The single-input form, in fp32 arithmetic.
template <>
class State<1> {
 public:
  __device__ void Load(const float* head) { tile_.Load(head); }
  __device__ void Store(float* head) { tile_.Store(head); }

  __device__ void Apply(const Step<1>& last, const Step<1>& step) {
    tile_.Decay(step.weights[kStateWeight]);
    tile_.AddProduct(last.keys[0], tile_.OfRows(last.updates[0]), step.weights[kLastTokenWeight]);
    tile_.AddProduct(step.keys[0], tile_.OfRows(step.updates[0]), step.weights[kTokenWeight]);
  }

  // Calls use(rank, row, the row's product with that rank's query) in one thread for each.
  template <typename Use>
  __device__ void Read(const Vectors<1>& queries, Use use) {
    tile_.ForEachRow(tile_.Multiply(queries[0]), [&](int row, float sum) { use(0, row, sum); });
  }

 private:
  using Tile = StateTile<kThreads, 8, 4, 4, true>;
  static_assert(Tile::kColumns == kKeyDim && Tile::kBandRows == kValueDim);

  Tile tile_;
};

// The multi-input form. A step adds eight outer products, which in fp32 arithmetic would take
// longer than reading the state. So tensor cores sum them, as the eight terms of a tf32 mma. Each
// factor is split in two (3xTF32), which keeps about 22 bits, and the state is then rounded once.
//
// A warp has 16 rows. Four lanes share two of them, and each has every fourth quad of columns.
template <>
class State<kMimoRank> {
 public:
  __device__ void Load(const float* head) {
    ForEachQuad(
        [&](Quad& s, int r, int column) { s = LoadQuad(head + Row(r) * kKeyDim + column); });
  }

  __device__ void Store(float* head) {
    ForEachQuad([&](const Quad& s, int r, int column) {
      StoreStreaming(ToFloat4(s), head + Row(r) * kKeyDim + column);
    });
  }

  // A lane supplies the factors of one rank. Each mma takes eight columns that are four apart, in
  // an order that leaves a lane with its own.
  __device__ void Apply(const Step<kMimoRank>& last, const Step<kMimoRank>& step) {
    const int rank = Lane() % kRowLanes;
    Tf32Terms<4> updates;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      updates.Set(r, __fmul_rn(step.weights[kLastTokenWeight], last.updates[rank][Row(r)]));
      updates.Set(2 + r, __fmul_rn(step.weights[kTokenWeight], step.updates[rank][Row(r)]));
    }
    const float decay = step.weights[kStateWeight];
#pragma unroll
    for (int quad = 0; quad < kQuads; quad += 2) {
      const int column = ColumnOf(quad + Lane() / kRowLanes % 2, Lane() / (2 * kRowLanes));
      const Quad last_keys = LoadQuad(last.keys[rank] + column);
      const Quad own_keys = LoadQuad(step.keys[rank] + column);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        Tf32Terms<2> keys;
        keys.Set(0, last_keys[c]);
        keys.Set(1, own_keys[c]);
        float sums[4] = {};
        MmaTf32(sums, updates.low, keys.high);
        MmaTf32(sums, updates.high, keys.low);
        MmaTf32(sums, updates.high, keys.high);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& s = quads_[i / 2][quad + i % 2][c];
          s = __fmaf_rn(s, decay, sums[i]);
        }
      }
    }
  }

  // As for the single-input form. Each of a row's lanes ends up with the sums of one rank.
  template <typename Use>
  __device__ void Read(const Vectors<kMimoRank>& queries, Use use) {
    float sums[2][kMimoRank] = {};
    ForEachQuad([&](const Quad& s, int r, int column) {
#pragma unroll
      for (int rank = 0; rank < kMimoRank; ++rank) {
        const Quad query = LoadQuad(queries[rank] + column);
        float& sum = sums[r][rank];
#pragma unroll
        for (int c = 0; c < 4; ++c) sum = __fmaf_rn(s[c], query[c], sum);
      }
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float low = AddAcross(sums[r][0], sums[r][1], 1);
      const float high = AddAcross(sums[r][2], sums[r][3], 1);
      use(Lane() % kRowLanes, Row(r), AddAcross(low, high, 2));
    }
  }

 private:
  static constexpr int kRowLanes = 4;
  static constexpr int kQuads = kKeyDim / kRowLanes / kFloatsPerVector;
  static_assert(kRowLanes == kMimoRank && kThreads / kRowLanes * 2 == kValueDim);

  // An mma's operand as the sum of two. The mma ignores the 13 lowest bits of each.
  template <int Count>
  struct Tf32Terms {
    __device__ void Set(int i, float x) {
      high[i] = (__float_as_uint(x) + 0x1000) & 0xffffe000U;
      low[i] = __float_as_uint(__fsub_rn(x, __uint_as_float(high[i])));
    }

    uint32_t high[Count];
    uint32_t low[Count];
  };

  static __device__ int Row(int r) { return threadIdx.x / kRowLanes * 2 + r; }
  static __device__ int ColumnOf(int quad, int lane) {
    return (quad * kRowLanes + lane) * kFloatsPerVector;
  }

  // Of two lanes that are `distance` apart, the lower gets the sum of their `low`s, and the upper
  // that of their `high`s.
  static __device__ float AddAcross(float low, float high, int distance) {
    uint32_t bits[] = {__float_as_uint(low), __float_as_uint(high)};
    Trade(bits[0], bits[1], distance);
    return __uint_as_float(bits[0]) + __uint_as_float(bits[1]);
  }

  // Calls visit(quad, its row among the lane's, its first column).
  template <typename Visit>
  __device__ void ForEachQuad(Visit visit) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
      for (int r = 0; r < 2; ++r) visit(quads_[r][quad], r, ColumnOf(quad, Lane() % kRowLanes));
    }
  }

  Quad quads_[2][kQuads] = {};
};

}  // namespace rondo::cuda::mamba3
