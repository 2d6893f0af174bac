// A band of rows of a head's state, in the registers of a block.
#pragma once

#include "kernels/cuda/strip.cuh"
#include "kernels/slot.h"

namespace rondo::cuda {

// For a base state, since a whole decode step's traffic will pass through the cache before it is
// read again.
__device__ __forceinline__ void StoreStreaming(float4 quad, float* to) {
  asm volatile("st.global.cs.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(quad.x), "f"(quad.y),
               "f"(quad.z), "f"(quad.w));
}

// A thread has `Quads` float4s of `Rows` rows, which it shares with RowLanes - 1 others of its
// warp. The order of a row's sums does not depend on `Rows` or `Threads`. An `Exact` tile is as
// large as its band, and so checks no bounds.
template <int Threads, int RowLanes, int Rows, int Quads = 4, bool Exact = false>
class StateTile {
 public:
  static constexpr int kThreads = Threads;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = RowLanes * Quads * kFloatsPerVector;
  static constexpr int kBandRows = Threads / RowLanes * Rows;

  using PerRow = Strip<Rows>;  // A number for each of the thread's rows.

  __device__ explicit StateTile(int rows = kBandRows, int pitch = kColumns)
      : rows_(rows), pitch_(pitch) {}

  __device__ void Load(const float* band) {
    ForEachQuad([&](float4& s, int r, int column) {
      if (HasRow(r)) s = QuadAt(band + Row(r) * pitch_ + column);
    });
  }

  __device__ void Store(float* band) {
    ForEachQuad([&](const float4& s, int r, int column) {
      if (HasRow(r)) StoreStreaming(s, band + Row(r) * pitch_ + column);
    });
  }

  // Picks the thread's rows from an array that has a number for each row of the band.
  __device__ PerRow OfRows(const float* values) const {
    if constexpr (Exact) values = static_cast<const float*>(__builtin_assume_aligned(values, 16));
    return MakeStrip<Rows>([&](int r) { return HasRow(r) ? values[Row(r)] : 0; });
  }

  // Calls use(row of the band, its number) in one thread for each row.
  template <typename Use>
  __device__ void ForEachRow(const PerRow& values, Use use) const {
    float mine = 0;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      if (r == Lane()) mine = values[r];
    }
    if (Lane() < Rows && HasRow(Lane())) use(Row(Lane()), mine);
  }

  // Only the next three methods change the state. Their roundings are explicit, so that a replayed
  // step has the bits of the original one.
  __device__ void Decay(float factor) {
    ForEachQuad([&](float4& s, int, int) { s = Times(s, {factor, factor, factor, factor}); });
  }

  __device__ void AddProduct(const float* key, const PerRow& updates, float weight) {
    const auto weighted = MakeStrip<Rows>([&](int r) { return __fmul_rn(weight, updates[r]); });
    ForEachQuad([&](float4& s, int r, int column) { Add(QuadAt(key + column), weighted[r], s); });
  }

  // A decay for each column, and then two products. One pass needs fewer registers than three.
  __device__ void DecayAndAdd(const float* factors, const float* key, const PerRow& updates,
                              const float* next_key, const PerRow& next_updates) {
    ForEachQuad([&](float4& s, int r, int column) {
      s = Times(s, QuadAt(factors + column));
      Add(QuadAt(key + column), updates[r], s);
      Add(QuadAt(next_key + column), next_updates[r], s);
    });
  }

  // Each row's product with `vector`. All the threads of a row get the same bits.
  __device__ PerRow Multiply(const float* vector) {
    PerRow sums = {};
    ForEachQuad([&](const float4& s, int r, int column) {
      const float4 x = QuadAt(vector + column);
      sums[r] = fmaf(s.w, x.w, fmaf(s.z, x.z, fmaf(s.y, x.y, fmaf(s.x, x.x, sums[r]))));
    });
#pragma unroll
    for (int lanes = 1; lanes < RowLanes; lanes *= 2) {
#pragma unroll
      for (int r = 0; r < Rows; ++r) sums[r] += __shfl_xor_sync(~0U, sums[r], lanes);
    }
    return sums;
  }

 private:
  static_assert(Rows <= RowLanes && RowLanes <= 32);

  static __device__ int Lane() { return threadIdx.x % RowLanes; }
  static __device__ int Row(int r) { return threadIdx.x / RowLanes * Rows + r; }
  __device__ bool HasRow(int r) const { return Exact || Row(r) < rows_; }

  static __device__ float4 QuadAt(const float* at) { return *reinterpret_cast<const float4*>(at); }

  static __device__ float4 Times(float4 a, float4 b) {
    return {__fmul_rn(a.x, b.x), __fmul_rn(a.y, b.y), __fmul_rn(a.z, b.z), __fmul_rn(a.w, b.w)};
  }

  static __device__ void Add(float4 k, float u, float4& s) {
    s = {__fmaf_rn(k.x, u, s.x), __fmaf_rn(k.y, u, s.y), __fmaf_rn(k.z, u, s.z),
         __fmaf_rn(k.w, u, s.w)};
  }

  // Calls visit(quad, its row among the thread's, its first column) for those within the pitch.
  template <typename Visit>
  __device__ void ForEachQuad(Visit visit) {
#pragma unroll
    for (int quad = 0; quad < Quads; ++quad) {
      const int column = (quad * RowLanes + Lane()) * kFloatsPerVector;
      if (!Exact && column >= pitch_) continue;
#pragma unroll
      for (int r = 0; r < Rows; ++r) visit(quads_[r][quad], r, column);
    }
  }

  const int rows_;
  const int pitch_;
  float4 quads_[Rows][Quads] = {};
};

}  // namespace rondo::cuda
