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
#include <type_traits>
#include <utility>

#include "cute/arch/cluster_sm90.hpp"
#include "cute/arch/copy_sm75.hpp"
#include "cute/arch/copy_sm90.hpp"
#include "cute/arch/mma_sm80.hpp"
#include "cute/arch/mma_sm90_gmma.hpp"
#include "kernels/cuda/mma/sizes.h"

namespace rondo::cuda::chunk {

inline constexpr int kTile = 64;
inline constexpr int kBlock = 16;  // The side of a block of a tile, not a thread block.
inline constexpr int kBlocks = kTile / kBlock;
inline constexpr int kPairs = 16;  // In each thread, for one tile.

// Warp and Thread count within the warpgroup.
__device__ __forceinline__ int Lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int Warp() { return threadIdx.x / 32 % 4; }
__device__ __forceinline__ int Thread() { return threadIdx.x % kWarpgroupThreads; }

// True in one lane, and always the same one. Under `Lane() == 0`, ptxas would wrap each TMA
// instruction in a loop over the active lanes.
__device__ __forceinline__ bool ElectLane() { return cute::elect_one_sync() != 0; }

// Returns `x`, but keeps the compiler from hoisting what is computed from it out of the loop over
// chunks, where it would hold registers.
__device__ __forceinline__ int NoHoist(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

__device__ __forceinline__ int PairRow(int pair) {
  return Warp() * kBlock + pair % 2 * 8 + Lane() / 4;
}
__device__ __forceinline__ int PairColumn(int pair) { return pair / 2 * 8 + Lane() % 4 * 2; }

// How far a thread's first element lies below the diagonal.
__device__ __forceinline__ int BelowDiagonal() { return NoHoist(PairRow(0) - PairColumn(0)); }

// Calls run(warp), with the warp's index as a constant. Each warp then has code of its own, which
// can skip the zero blocks of a triangular matrix without a branch.
template <int W = 0, typename Run>
__device__ __forceinline__ void SpecializeByWarp(Run run) {
  if constexpr (W + 1 < kBlocks) {
    if (Warp() != W) return SpecializeByWarp<W + 1>(run);
  }
  run(std::integral_constant<int, W>{});
}

// Each warpgroup has a named barrier of its own.
__device__ __forceinline__ void SyncWarpgroup() {
  asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.x / kWarpgroupThreads + 1), "n"(kWarpgroupThreads)
               : "memory");
}

// The same, and returns whether any thread's `vote` is true.
__device__ __forceinline__ bool SyncWarpgroupOr(bool vote) {
  int any;
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.s32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(static_cast<int>(vote)), "r"(threadIdx.x / kWarpgroupThreads + 1),
        "n"(kWarpgroupThreads)
      : "memory");
  return any != 0;
}

// Orders a thread's shared-memory accesses before those of wgmma and TMA.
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

// The rounding error of Pack.
__device__ __forceinline__ float2 Remainder(float2 pair) { return pair - Unpack(Pack(pair)); }

// A pair of scales as two bf16 terms each, in the bits of a float2.
__device__ __forceinline__ float2 SplitScales(float2 scales) {
  return {__uint_as_float(Pack(scales)), __uint_as_float(Pack(Remainder(scales)))};
}

// Pack(Unpack(bf16s) * scales) in two instructions, not five, from SplitScales(scales).
__device__ __forceinline__ uint32_t ScalePacked(uint32_t bf16s, float2 split) {
  uint32_t scaled;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(scaled) : "r"(bf16s), "r"(__float_as_uint(split.y)));
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(scaled) : "r"(bf16s), "r"(__float_as_uint(split.x)));
  return scaled;
}

// Rounds an operand of a tf32 mma. The low 13 bits are left as they are, since the mma ignores
// them.
__device__ __forceinline__ uint32_t RoundToTf32(float x) { return __float_as_uint(x) + 0x1000; }

// Rounds to tf32 and clears those bits, for a value that fp32 arithmetic also reads.
__device__ __forceinline__ float NearestTf32(float x) {
  uint32_t bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

// Sums over the four threads that share a row.
__device__ __forceinline__ float SumOverRow(float x) {
  x += __shfl_xor_sync(~0U, x, 1);
  return x + __shfl_xor_sync(~0U, x, 2);
}

// The entries of a vector at the columns of a pair.
__device__ __forceinline__ float2 AtColumns(const float* vector, int pair) {
  return *reinterpret_cast<const float2*>(vector + PairColumn(pair));
}

// Tiles.

// A tile of 16-bit elements in shared memory, in the 128-byte swizzle that wgmma and TMA share.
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

// A tile of fp32 in registers.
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

// The rounding error of MakeOperand. A tile is kept "as two terms" by keeping both, whose sum has
// 16 significant bits.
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

__device__ __forceinline__ void MultiplyEntries(Accumulator& tile, const Accumulator& factors) {
#pragma unroll
  for (int p = 0; p < kPairs; ++p) tile.pairs[p] = tile.pairs[p] * factors.pairs[p];
}

// A number for each of a thread's two rows.
struct RowValues {
  float of_half[2];

  __device__ float operator[](int pair) const { return of_half[pair % 2]; }
};

__device__ __forceinline__ RowValues operator*(const RowValues& a, const RowValues& b) {
  return {a[0] * b[0], a[1] * b[1]};
}

__device__ __forceinline__ RowValues operator*(const RowValues& a, float b) {
  return {a[0] * b, a[1] * b};
}

__device__ __forceinline__ RowValues SumOverRows(const RowValues& shares) {
  return {SumOverRow(shares[0]), SumOverRow(shares[1])};
}

__device__ __forceinline__ void ScaleRows(Accumulator& tile, const RowValues& scales) {
#pragma unroll
  for (int p = 0; p < kPairs; ++p) tile.pairs[p] = tile.pairs[p] * scales[p];
}

__device__ __forceinline__ RowValues LoadRows(const float* vector) {
  return {vector[PairRow(0)], vector[PairRow(1)]};
}

// Stores one number for each row. It first waits for the warp, which may still be reading the old
// ones.
__device__ __forceinline__ void StoreRows(const RowValues& rows, float* vector) {
  __syncwarp();
  const int half = Lane() % 2;
  if (Lane() % 4 < 2) vector[PairRow(half)] = half == 0 ? rows[0] : rows[1];
}

// A vector's entries at all of a thread's columns.
struct ColumnValues {
  float2 of_eight[kPairs / 2];

  __device__ float2 operator[](int pair) const { return of_eight[pair / 2]; }
};

__device__ __forceinline__ ColumnValues SameInAllColumns(float x) {
  ColumnValues columns;
#pragma unroll
  for (int i = 0; i < kPairs / 2; ++i) columns.of_eight[i] = {x, x};
  return columns;
}

__device__ __forceinline__ ColumnValues LoadColumns(const float* vector) {
  ColumnValues columns;
#pragma unroll
  for (int p = 0; p < kPairs; p += 2) columns.of_eight[p / 2] = AtColumns(vector, p);
  return columns;
}

__device__ __forceinline__ void ScaleColumns(Accumulator& tile, const ColumnValues& scales) {
#pragma unroll
  for (int p = 0; p < kPairs; ++p) tile.pairs[p] = tile.pairs[p] * scales[p];
}

// The diagonal's entries in a thread's rows.
__device__ __forceinline__ RowValues DiagonalOf(const Accumulator& tile) {
  const auto pick = [](float2 pair) { return Lane() / 4 % 2 == 0 ? pair.x : pair.y; };
  RowValues mine;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const RowValues of_block = {pick(tile.pairs[4 * block]), pick(tile.pairs[4 * block + 3])};
    if (block == 0 || block == Warp()) mine = of_block;
  }
  const int holder = Lane() / 8;  // Among the four threads of the row.
  return {__shfl_sync(~0U, mine[0], holder, 4), __shfl_sync(~0U, mine[1], holder, 4)};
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
  const int lane = NoHoist(Lane());
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) StoreBlock(tile.blocks[b], panel, Warp(), b, lane);
}

// The lane's row of a block that moves transposed. Warp w has columns 16w to 16w + 15 of the panel.
__device__ __forceinline__ cute::uint128_t& TransposedAddress(Panel& panel, int block,
                                                              unsigned lane) {
  return reinterpret_cast<cute::uint128_t&>(panel.pieces[block * kBlock + lane / 16 * 8 + lane % 8]
                                                        [(Warp() * 2 + lane / 8 % 2) ^ lane % 8]);
}

__device__ __forceinline__ Operand LoadTransposed(Panel& panel) {
  Operand tile;
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    uint32_t* pairs = tile.blocks[b].pairs;
    cute::SM75_U16x8_LDSM_T::copy(TransposedAddress(panel, b, Lane()), pairs[0], pairs[1], pairs[2],
                                  pairs[3]);
  }
  return tile;
}

__device__ __forceinline__ void StoreTransposed(const Operand& tile, Panel& panel,
                                                int lane = Lane()) {
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    const uint32_t* pairs = tile.blocks[b].pairs;
    cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                  TransposedAddress(panel, b, lane));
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

// A warpgroup's products. These are wgmma instructions, which run asynchronously. Call
// BeginProducts (wgmma.fence), the Multiply functions, CommitProducts (wgmma.commit_group), and
// then WaitProducts (wgmma.wait_group) before anything touches their registers. Meanwhile the warps
// can do arithmetic, but their loads, stores and shuffles queue behind the products. So whatever
// that arithmetic reads from shared memory is loaded before BeginProducts.

enum class Write { kReplace, kAdd };

namespace internal {

using Major = cute::SM90::GMMA::Major;

// The wgmma descriptor of the slice of a panel that starts `offset` bytes in.
__device__ __forceinline__ uint64_t Describe(const Panel& panel, int offset) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{sizeof(Panel) / 8 / 16} << 32;
  // If the compiler kept descriptors from one product to the next, it would run out of uniform
  // registers.
  const uint32_t start = NoHoist(cute::cast_smem_ptr_to_uint(&panel) / 16);
  return kSwizzle128 | kEightRows | (start + offset / 16);
}

template <typename Instruction, int... I, typename... Inputs>
__device__ __forceinline__ void Issue(Accumulator* sums, bool add,
                                      std::integer_sequence<int, I...> /*values*/,
                                      const Inputs&... inputs) {
  Instruction::fma(
      inputs...,
      (I % 2 == 0 ? sums[I / 32].pairs[I / 2 % kPairs].x : sums[I / 32].pairs[I / 2 % kPairs].y)...,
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
        &sum, i > 0 || write == Write::kAdd, Values{}, pairs[0], pairs[1], pairs[2], pairs[3],
        Describe(b, i * kStep));
  }
}

// Block `i` of a's columns, for the left (0) or right (1) half of a * b^T.
template <int Half, int... I>
__device__ __forceinline__ void MultiplyIntoHalf(Accumulator& sum, const Operand& a, const Panel& b,
                                                 int i, Write write,
                                                 std::integer_sequence<int, I...> /*values*/) {
  const uint32_t* pairs = a.blocks[i].pairs;
  Issue<cute::SM90::GMMA::MMA_64x32x16_F32BF16BF16_RS<Major::K, Major::K>>(
      &sum, i > 0 || write == Write::kAdd, std::integer_sequence<int, Half * kPairs + I...>{},
      pairs[0], pairs[1], pairs[2], pairs[3],
      Describe(b, Half * sizeof(Panel) / 2 + i * kBlock * 2));
}

// Keeps the compiler from moving a use of the registers across this point.
__device__ __forceinline__ void Pin(Accumulator& tile) {
#pragma unroll
  for (int p = 0; p < kPairs; ++p)
    asm volatile("" : "+f"(tile.pairs[p].x), "+f"(tile.pairs[p].y)::"memory");
}
__device__ __forceinline__ void Pin(Operand& tile) {
#pragma unroll
  for (int p = 0; p < kPairs; ++p) asm volatile("" : "+r"(tile[p])::"memory");
}
template <typename Tile, int N>
__device__ __forceinline__ void Pin(Tile (&tiles)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) Pin(tiles[i]);
}

}  // namespace internal

// Keeps the compiler from moving the computation of these tiles to their next use.
template <typename... Tiles>
__device__ __forceinline__ void ComputeNow(Tiles&... tiles) {
  (internal::Pin(tiles), ...);
}

// `inputs` are the tiles in registers that the coming products read.
template <typename... Tiles>
__device__ __forceinline__ void BeginProducts(Tiles&... inputs) {
  (internal::Pin(inputs), ...);
  cute::warpgroup_arrive();
}

__device__ __forceinline__ void CommitProducts() { cute::warpgroup_commit_batch(); }

// ptxas moves no instruction across this. A pair of them holds work between the issue of products
// and the wait for them. Otherwise ptxas puts it among the wgmma instructions, which delays those,
// or after the wait. The instruction itself only signals a profiler's counter.
__device__ __forceinline__ void FenceSchedule() { asm volatile("pmevent 0;" ::: "memory"); }

// Waits until at most `Pending` commits are unfinished, which completes `results`.
template <int Pending = 0, typename... Tiles>
__device__ __forceinline__ void WaitProducts(Tiles&... results) {
  cute::warpgroup_wait<Pending>();
  (internal::Pin(results), ...);
}

// sum += a * b, or with kReplace, sum = a * b.
__device__ __forceinline__ void Multiply(Accumulator& sum, const Operand& a, const Panel& b,
                                         Write write = Write::kAdd) {
  internal::Multiply<internal::Major::MN>(sum, a, b, write);
}

// The same over two tiles side by side.
__device__ __forceinline__ void Multiply(Accumulator (&sum)[2], const Operand& a,
                                         const Panel (&b)[2]) {
  using internal::Major;
  constexpr uint64_t kToSecondPanel = sizeof(Panel) / 16 << 16;
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const uint32_t* pairs = a.blocks[i].pairs;
    internal::Issue<cute::SM90::GMMA::MMA_64x128x16_F32BF16BF16_RS<Major::K, Major::MN>>(
        sum, true, std::make_integer_sequence<int, 4 * kPairs>{}, pairs[0], pairs[1], pairs[2],
        pairs[3], internal::Describe(b[0], i * sizeof(Panel) / kBlocks) | kToSecondPanel);
  }
}

// sum += a^T * b.
__device__ __forceinline__ void MultiplyColumns(Accumulator& sum, const Panel& a, const Panel& b) {
  using internal::Major;
  constexpr int kStep = sizeof(Panel) / kBlocks;
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    internal::Issue<cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_SS<Major::MN, Major::MN>>(
        &sum, true, internal::Values{}, internal::Describe(a, i * kStep),
        internal::Describe(b, i * kStep));
  }
}

// sum += a * b^T, or with kReplace, sum = a * b^T.
__device__ __forceinline__ void MultiplyTransposed(Accumulator& sum, const Operand& a,
                                                   const Panel& b, Write write) {
  internal::Multiply<internal::Major::K>(sum, a, b, write);
}

// The same for a lower-triangular b, without its quarter that is all zeros. The left and right
// halves of `sum` are separate products, which must not be in flight beside one over all of it.
__device__ __forceinline__ void MultiplyTriangle(Accumulator& sum, const Operand& a, const Panel& b,
                                                 Write write) {
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    constexpr std::make_integer_sequence<int, kPairs> kValues;
    if (i < kBlocks / 2) internal::MultiplyIntoHalf<0>(sum, a, b, i, write, kValues);
    internal::MultiplyIntoHalf<1>(sum, a, b, i, write, kValues);
  }
}

__device__ __forceinline__ void MultiplyTransposed(Accumulator& sum, const Panel& a, const Panel& b,
                                                   Write write) {
  using internal::Major;
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    internal::Issue<cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_SS<Major::K, Major::K>>(
        &sum, i > 0 || write == Write::kAdd, internal::Values{},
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
