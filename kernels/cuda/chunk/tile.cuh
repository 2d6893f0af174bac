// 64 x 64 tiles in shared memory and in a warpgroup's registers, and the tensor-core products on
// them.
//
// In registers, warp w of the warpgroup holds rows 16w to 16w + 15. A thread's values come in pairs
// of neighbouring columns: pair p is in row PairRow(p), at column PairColumn(p). Four pairs make a
// 16 x 16 block, which is the unit of ldmatrix and mma.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <utility>

#include "cute/arch/copy_sm75.hpp"
#include "cute/arch/copy_sm90.hpp"
#include "cute/arch/mma_sm80.hpp"
#include "cute/arch/mma_sm90_gmma.hpp"

namespace rondo::cuda::chunk {

inline constexpr int kTile = 64;
inline constexpr int kBlock = 16;
inline constexpr int kBlocks = kTile / kBlock;
inline constexpr int kPairs = 16;
inline constexpr int kWarpgroup = 128;

__device__ __forceinline__ int Lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int Warp() { return threadIdx.x / 32 % 4; }
__device__ __forceinline__ int Thread() { return threadIdx.x % kWarpgroup; }

// Keeps the compiler from hoisting what follows from `x` out of the loop over chunks, which would
// hold registers that cannot be spared.
__device__ __forceinline__ int Fresh(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

__device__ __forceinline__ int PairRow(int pair) {
  return Warp() * kBlock + pair % 2 * 8 + Lane() / 4;
}
__device__ __forceinline__ int PairColumn(int pair) { return pair / 2 * 8 + Lane() % 4 * 2; }

// Each warpgroup has a named barrier of its own.
__device__ __forceinline__ void SyncWarpgroup() {
  asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.x / kWarpgroup + 1), "n"(kWarpgroup) : "memory");
}

// The same, and returns whether any thread's `vote` is true.
__device__ __forceinline__ bool SyncWarpgroupOr(bool vote) {
  int any;
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.s32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(static_cast<int>(vote)), "r"(threadIdx.x / kWarpgroup + 1), "n"(kWarpgroup)
      : "memory");
  return any != 0;
}

// Orders a thread's shared-memory accesses before those of wgmma and the copy engine.
__device__ __forceinline__ void FenceAsync() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Pairs.

__device__ __forceinline__ float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
__device__ __forceinline__ float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }
__device__ __forceinline__ float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
__device__ __forceinline__ float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }

__device__ __forceinline__ uint32_t Pack(float2 pair) {
  return __builtin_bit_cast(uint32_t, __nv_bfloat162_raw(__float22bfloat162_rn(pair)));
}
__device__ __forceinline__ float2 Unpack(uint32_t bf16s) {
  return {__uint_as_float(bf16s << 16), __uint_as_float(bf16s & 0xffff0000U)};
}
__device__ __forceinline__ uint32_t PackFp16(float2 pair) {
  return __builtin_bit_cast(uint32_t, __half2_raw(__float22half2_rn(pair)));
}
__device__ __forceinline__ float2 UnpackFp16(uint32_t fp16s) {
  return __half22float2(__builtin_bit_cast(__half2_raw, fp16s));
}

// What Pack drops.
__device__ __forceinline__ float2 Remainder(float2 pair) { return pair - Unpack(Pack(pair)); }

// As an operand of the tensor core, which ignores the last 13 bits.
__device__ __forceinline__ uint32_t RoundToTf32(float x) { return __float_as_uint(x) + 0x1000; }

// As a number.
__device__ __forceinline__ float NearestTf32(float x) {
  uint32_t bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

// Over the four threads that share a row.
__device__ __forceinline__ float SumOverRow(float x) {
  x += __shfl_xor_sync(~0U, x, 1);
  return x + __shfl_xor_sync(~0U, x, 2);
}

// The entries of a vector at the columns of a pair.
__device__ __forceinline__ float2 AtColumns(const float* vector, int pair) {
  return *reinterpret_cast<const float2*>(vector + PairColumn(pair));
}

// Tiles.

// 16-bit elements in shared memory, in the 128-byte swizzle that wgmma and the copy engine share.
struct alignas(1024) Panel {
  uint4 pieces[kTile][8];

  // The eight elements that start at a column.
  __device__ uint4& At(int row, int column) { return pieces[row][(column / 8) ^ (row % 8)]; }

  __device__ uint16_t& BitsAt(unsigned row, unsigned column) {
    return *reinterpret_cast<uint16_t*>(reinterpret_cast<char*>(pieces[row]) +
                                        (column * 2 ^ row % 8 * 16));
  }

  // The two elements that start at an even column.
  __device__ uint32_t& PairAt(unsigned row, unsigned column) {
    return reinterpret_cast<uint32_t&>(BitsAt(row, column));
  }
};

// fp32 in registers.
struct Accumulator {
  float2 pairs[kPairs];
};

// bf16 in registers: a 16 x 16 block, and a tile.
struct Fragment {
  uint32_t pairs[4];
};
struct Operand {
  Fragment blocks[kBlocks];

  __device__ uint32_t& operator[](int pair) { return blocks[pair / 4].pairs[pair % 4]; }
};

// The tile whose pairs are pair_at(0), pair_at(1) and so on, rounded.
template <typename PairAt>
__device__ __forceinline__ Operand MakeOperand(PairAt pair_at) {
  Operand operand;
#pragma unroll
  for (int p = 0; p < kPairs; ++p) operand[p] = Pack(pair_at(p));
  return operand;
}

// The second term of that tile.
template <typename PairAt>
__device__ __forceinline__ Operand MakeRemainder(PairAt pair_at) {
  return MakeOperand([&](int p) { return Remainder(pair_at(p)); });
}

__device__ __forceinline__ Operand Round(const Accumulator& tile) {
  return MakeOperand([&](int p) { return tile.pairs[p]; });
}

__device__ __forceinline__ void ScaleColumns(Accumulator& tile, const float* scales) {
#pragma unroll
  for (int p = 0; p < kPairs; ++p) tile.pairs[p] = tile.pairs[p] * AtColumns(scales, p);
}

// A number for each of a thread's two rows.
struct RowValues {
  float of_half[2];

  __device__ float operator[](int pair) const { return of_half[pair % 2]; }
};

// A thread's share of a block's diagonal, from its first and last pairs. One thread of a row has it
// all.
__device__ __forceinline__ RowValues OnDiagonal(float2 first, float2 last) {
  const int row = Lane() / 4;
  if (row / 2 != Lane() % 4) return {};
  return row % 2 == 0 ? RowValues{first.x, last.x} : RowValues{first.y, last.y};
}

// Adds the squares of a thread's share of a block.
__device__ __forceinline__ void AddSquares(RowValues& sums, const Fragment& block) {
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    const float2 x = Unpack(block.pairs[p]);
    sums.of_half[p % 2] += x.x * x.x;
    sums.of_half[p % 2] += x.y * x.y;
  }
}

// Blocks between a panel and a warp. `row` and `column` count blocks of the panel.

__device__ __forceinline__ cute::uint128_t& LaneAddress(Panel& panel, int row, int column,
                                                        unsigned lane = Lane()) {
  // Panel::At, in a form which shows the compiler that all rows of blocks share their swizzle.
  return reinterpret_cast<cute::uint128_t&>(
      panel.pieces[row * kBlock + lane % 16][(column * 2 + lane / 16) ^ lane % 8]);
}

__device__ __forceinline__ Fragment LoadBlock(Panel& panel, int row, int column,
                                              int lane = Lane()) {
  Fragment f;
  cute::SM75_U32x4_LDSM_N::copy(LaneAddress(panel, row, column, lane), f.pairs[0], f.pairs[1],
                                f.pairs[2], f.pairs[3]);
  return f;
}

__device__ __forceinline__ void StoreBlock(const Fragment& f, Panel& panel, int row, int column,
                                           int lane = Lane()) {
  cute::SM90_U32x4_STSM_N::copy(f.pairs[0], f.pairs[1], f.pairs[2], f.pairs[3],
                                LaneAddress(panel, row, column, lane));
}

__device__ __forceinline__ void Store(const Operand& tile, Panel& panel) {
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) StoreBlock(tile.blocks[b], panel, Warp(), b);
}

// Warp w touches only columns 16w to 16w + 15 of the panel in these two.
__device__ __forceinline__ Fragment LoadTransposedBlock(Panel& panel, int block) {
  Fragment f;
  cute::SM75_U16x8_LDSM_T::copy(LaneAddress(panel, block, Warp()), f.pairs[0], f.pairs[2],
                                f.pairs[1], f.pairs[3]);
  return f;
}

__device__ __forceinline__ void StoreTransposed(const Operand& tile, Panel& panel) {
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    const Fragment& f = tile.blocks[b];
    cute::SM90_U16x8_STSM_T::copy(f.pairs[0], f.pairs[2], f.pairs[1], f.pairs[3],
                                  LaneAddress(panel, b, Warp()));
  }
}

// A warp's products.

// `top` and `bottom` gain rows 0 to 7 and 8 to 15 of a * b^T, where b is half of a block: its rows
// 0 to 7 or 8 to 15.
__device__ __forceinline__ void MultiplyHalf(float2& top, float2& bottom, const Fragment& a,
                                             const Fragment& b, int half) {
  cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(top.x, top.y, bottom.x, bottom.y, a.pairs[0],
                                            a.pairs[1], a.pairs[2], a.pairs[3], b.pairs[half],
                                            b.pairs[half + 2], top.x, top.y, bottom.x, bottom.y);
}

// The four pairs of `sum` gain a * b^T.
__device__ __forceinline__ void MultiplyBlocks(float2* sum, const Fragment& a, const Fragment& b) {
  MultiplyHalf(sum[0], sum[1], a, b, 0);
  MultiplyHalf(sum[2], sum[3], a, b, 1);
}

// A warpgroup's products. They run asynchronously: BeginProducts, products, CommitProducts, and
// then WaitProducts before anything touches their registers.

enum class Write { kReplace, kAdd };

namespace internal {

using Major = cute::SM90::GMMA::Major;

// Describes the slice of a panel that starts `offset` bytes in.
__device__ __forceinline__ uint64_t Describe(const Panel& panel, int offset) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{sizeof(Panel) / 8 / 16} << 32;
  return kSwizzle128 | kEightRows | (cute::cast_smem_ptr_to_uint(&panel) / 16 + offset / 16);
}

template <typename Instruction, int... I, typename... Inputs>
__device__ __forceinline__ void Issue(Accumulator& sum, bool add,
                                      std::integer_sequence<int, I...> /*values*/,
                                      const Inputs&... inputs) {
  Instruction::fma(inputs..., (I % 2 == 0 ? sum.pairs[I / 2].x : sum.pairs[I / 2].y)...,
                   static_cast<cute::SM90::GMMA::ScaleOut>(add));
}

using Values = std::make_integer_sequence<int, 2 * kPairs>;

template <Major B>
__device__ __forceinline__ void Multiply(Accumulator& sum, const Operand& a, const Panel& b,
                                         Write write) {
  constexpr int kStep = B == Major::K ? kBlock * 2 : sizeof(Panel) / kBlocks;
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const uint32_t* pairs = a.blocks[i].pairs;
    Issue<cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_RS<Major::K, B>>(
        sum, i > 0 || write == Write::kAdd, Values{}, pairs[0], pairs[1], pairs[2], pairs[3],
        Describe(b, i * kStep));
  }
}

// Keeps the compiler from moving a use of the registers across this point.
__device__ __forceinline__ void Pin(Accumulator& tile) {
#pragma unroll
  for (float2& pair : tile.pairs) asm volatile("" : "+f"(pair.x), "+f"(pair.y)::"memory");
}
__device__ __forceinline__ void Pin(Operand& tile) {
#pragma unroll
  for (int p = 0; p < kPairs; ++p) asm volatile("" : "+r"(tile[p])::"memory");
}
template <typename Tile, int N>
__device__ __forceinline__ void Pin(Tile (&tiles)[N]) {
#pragma unroll
  for (Tile& tile : tiles) Pin(tile);
}

}  // namespace internal

// Keeps the compiler from putting off the work on these tiles.
template <typename... Tiles>
__device__ __forceinline__ void Finish(Tiles&... tiles) {
  (internal::Pin(tiles), ...);
}

// `inputs` are the tiles in registers that the coming products read.
template <typename... Tiles>
__device__ __forceinline__ void BeginProducts(Tiles&... inputs) {
  (internal::Pin(inputs), ...);
  cute::warpgroup_arrive();
}

__device__ __forceinline__ void CommitProducts() { cute::warpgroup_commit_batch(); }

// Waits until at most `Pending` commits are unfinished, which completes `results`.
template <int Pending = 0, typename... Tiles>
__device__ __forceinline__ void WaitProducts(Tiles&... results) {
  cute::warpgroup_wait<Pending>();
  (internal::Pin(results), ...);
}

// sum += a * b, or = .
__device__ __forceinline__ void Multiply(Accumulator& sum, const Operand& a, const Panel& b,
                                         Write write = Write::kAdd) {
  internal::Multiply<internal::Major::MN>(sum, a, b, write);
}

// sum += a^T * b.
__device__ __forceinline__ void MultiplyColumns(Accumulator& sum, const Panel& a, const Panel& b) {
  using internal::Major;
  constexpr int kStep = sizeof(Panel) / kBlocks;
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    internal::Issue<cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_SS<Major::MN, Major::MN>>(
        sum, true, internal::Values{}, internal::Describe(a, i * kStep),
        internal::Describe(b, i * kStep));
  }
}

// sum = a * b^T, or += .
__device__ __forceinline__ void MultiplyTransposed(Accumulator& sum, const Operand& a,
                                                   const Panel& b, Write write) {
  internal::Multiply<internal::Major::K>(sum, a, b, write);
}

__device__ __forceinline__ void MultiplyTransposed(Accumulator& sum, const Panel& a, const Panel& b,
                                                   Write write) {
  using internal::Major;
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    internal::Issue<cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_SS<Major::K, Major::K>>(
        sum, i > 0 || write == Write::kAdd, internal::Values{},
        internal::Describe(a, i * kBlock * 2), internal::Describe(b, i * kBlock * 2));
  }
}

// The same over two tiles side by side.
template <typename Tile>
__device__ __forceinline__ void MultiplyTransposed(Accumulator& product, const Tile (&a)[2],
                                                   const Panel (&b)[2]) {
  MultiplyTransposed(product, a[0], b[0], Write::kReplace);
  MultiplyTransposed(product, a[1], b[1], Write::kAdd);
}

}  // namespace rondo::cuda::chunk
