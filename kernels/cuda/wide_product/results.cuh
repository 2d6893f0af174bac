// The epilogues of the prefill GEMM (kernel.cuh). With y = sum + bias, rounded to 16 bits:
//
//   kStore          out = y
//   kGate           out = silu(y in the gate half) * y in the value half
//   kAddToResidual  residual += addend_scale * y. For a WideNorm, also out = weight * residual
//                   and partial sums of residual²
//
// Work. A consumer holds a finished tile in registers, and writes one piece of kPieceColumns
// columns at a time while it multiplies the next tile. Lanes exchange values so that each stores 16
// bytes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/mma/trade.cuh"
#include "kernels/cuda/mma/warp.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/cuda/wide_product/schedule.cuh"

namespace rondo::cuda::wide {

template <typename Element, int Outputs>
class TileWriter {
 public:
  __device__ TileWriter(const Arguments& arguments, const Schedule<Outputs>& schedule)
      : arguments_(arguments), schedule_(schedule) {}

  // One step of work, for the gaps between the wgmmas of `cluster_tile`. It writes a piece of the
  // previous tile, or once all are written, prepares to write this one.
  __device__ __forceinline__ void Advance(int cluster_tile) {
    if (written_ < arguments_.TileColumns()) {
      WritePiece();
    } else if (written_ != kReady) {
      origin_ = schedule_.OriginOf(cluster_tile);
      written_ = kReady;
      if (arguments_.residual != nullptr) FetchResidual(0);
    }
  }

  // Writes what is left of the previous tile, and then holds this one.
  __device__ __forceinline__ void Hold(Accumulator<Outputs>& sums, int cluster_tile) {
#pragma unroll 1
    while (written_ != kReady) Advance(cluster_tile);
    if (arguments_.product.bias != nullptr) AddBias(sums);
    held_ = Round<Element>(sums);
    written_ = 0;
  }

  __device__ __forceinline__ void Flush() {
#pragma unroll 1
    while (written_ < arguments_.TileColumns()) WritePiece();
  }

 private:
  using Piece = Operand<kPieceColumns>;
  static constexpr int kPairs = Outputs / 4;
  static constexpr int kPiecePairs = kPieceColumns / 4;
  static constexpr int kReady = 2 * Outputs;

  static __device__ Strip<2> Widen(uint32_t pair) {
    if constexpr (std::is_same_v<Element, __half>) {
      const float2 x = __half22float2(__builtin_bit_cast(__half2_raw, pair));
      return {x.x, x.y};
    } else {
      return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
    }
  }

  __device__ int Row(int half) const {
    return origin_.x + ConsumerWarp() * kMmaRows + LaneRow(half);
  }

  __device__ bool Exists(int row, int column) const {
    return row < arguments_.product.in.count && column < arguments_.product.out_columns.count;
  }

  __device__ Element* Out(int row, int column) const {
    const Product& product = arguments_.product;
    return reinterpret_cast<Element*>(product.out.data) + product.out_columns.first +
           row * product.out.stride + column;
  }

  __device__ float* Residual(int row, int column) const {
    return arguments_.residual + int64_t{row} * arguments_.product.out_columns.count + column;
  }

  __device__ __forceinline__ void WritePiece() {
    Piece piece = NextPiece<0>();
    if constexpr (Outputs % (2 * kPieceColumns) == 0) {
      if (arguments_.gated) Gate(NextPiece<kPairs / 2>(), piece);
    }
    uint4 rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t* pairs = piece.pairs + half;
      rows[half] = {pairs[0], pairs[2], pairs[4], pairs[6]};
      Trade(rows[half].x, rows[half].y, 1);
      Trade(rows[half].z, rows[half].w, 1);
    }
    if (arguments_.residual != nullptr) {
      WaitCopies<0>();
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) AddToResidual(rows[half], half);
      if (written_ + kPieceColumns < Outputs) FetchResidual(written_ + kPieceColumns);
    }
    const int column = origin_.y + written_ + Lane() % 4 * 8;
    written_ += kPieceColumns;
    if (arguments_.residual != nullptr && arguments_.output_norm.squares == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Trade(rows[half].x, rows[half].z, 2);
      Trade(rows[half].y, rows[half].w, 2);
      StoreIf(Exists(Row(half), column), Out(Row(half), column), rows[half]);
    }
  }

  // Without a branch, which would keep the compiler from overlapping the work around it.
  static __device__ __forceinline__ void StoreIf(bool wanted, void* to, uint4 words) {
    asm volatile(
        "{ .reg .pred wanted;\n"
        "setp.ne.u32 wanted, %0, 0;\n"
        "@wanted st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(static_cast<uint32_t>(wanted)),
        "l"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
  }

  // In each row of a piece, a lane adds two quads of columns to the residual.
  static __device__ int QuadColumn(int quad) {
    return quad * 16 + Lane() % 2 * 8 + Lane() / 2 % 2 * 4;
  }

  // Prefetches a piece's residual and norm weights into shared memory, since no registers are free.
  __device__ __forceinline__ void FetchResidual(int first) const {
    ResidualPiece& piece = schedule_.residual_piece();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = Row(i / 2);
      const int column = origin_.y + first + QuadColumn(i % 2);
      CopyPiece(&piece.quads[i / 2][i % 2][Lane()], Residual(row, column), Exists(row, column));
    }
    if (const float* weight = arguments_.output_norm.weight; weight != nullptr && Lane() < 8) {
      const int column = origin_.y + first + Lane() * 4;
      CopyPiece(&piece.norm_weights[Lane()], weight + column, Exists(0, column));
    }
    CommitCopies();
  }

  // Takes two quads of a row's results, and replaces them with the new residual times the norm's
  // weights.
  __device__ __forceinline__ void AddToResidual(uint4& words, int half) const {
    const ResidualPiece& piece = schedule_.residual_piece();
    const float scale = arguments_.addend_scale;
    float squares = 0;
    const auto add = [&](uint32_t& first, uint32_t& second, int quad) {
      const float4 before = piece.quads[half][quad][Lane()];
      const float4 weights = piece.norm_weights[QuadColumn(quad) / 4];
      const Strip<2> a = Widen(first);
      const Strip<2> b = Widen(second);
      const float4 x = {__fmaf_rn(scale, a[0], before.x), __fmaf_rn(scale, a[1], before.y),
                        __fmaf_rn(scale, b[0], before.z), __fmaf_rn(scale, b[1], before.w)};
      first = PackPair<Element>(x.x * weights.x, x.y * weights.y);
      second = PackPair<Element>(x.z * weights.z, x.w * weights.w);
      const int column = origin_.y + written_ + QuadColumn(quad);
      const bool exists = Exists(Row(half), column);
      const float sum = __fmaf_rn(
          x.w, x.w, __fmaf_rn(x.z, x.z, __fmaf_rn(x.y, x.y, __fmaf_rn(x.x, x.x, squares))));
      squares = exists ? sum : squares;
      StoreIf(exists, Residual(Row(half), column), __builtin_bit_cast(uint4, x));
    };
    add(words.x, words.y, 0);
    add(words.z, words.w, 1);
    StoreSquares(squares, Row(half));
  }

  // Adds up the squares of a row's four lanes, and stores them as the piece's partial sum.
  __device__ __forceinline__ void StoreSquares(float squares, int row) const {
    static_assert(kPieceColumns == WideNorm::kPartColumns);
    const WideNorm& norm = arguments_.output_norm;
    squares += __shfl_xor_sync(~0U, squares, 1);
    squares += __shfl_xor_sync(~0U, squares, 2);
    const unsigned column = origin_.y + written_;
    if (norm.squares == nullptr || Lane() % 4 != 0 || !Exists(row, column)) return;
    norm.squares[column / kPieceColumns * WideNorm::PitchFor(arguments_.product.in.count) + row] =
        squares;
  }

  // The next piece to write, among the held registers from `First` on. An index at run time would
  // move them to local memory, so this is a chain of selects, in PTX that the compiler cannot turn
  // back into an index.
  template <int First>
  __device__ __forceinline__ Piece NextPiece() const {
    Piece piece;
#pragma unroll
    for (int p = 0; p < kPairs - First; ++p) {
      uint32_t& pair = piece.pairs[p % kPiecePairs];
      if (p < kPiecePairs) {
        pair = held_.pairs[First + p];
      } else {
        asm("slct.b32.s32 %0, %1, %0, %2;"
            : "+r"(pair)
            : "r"(held_.pairs[First + p]), "r"(written_ - p / kPiecePairs * kPieceColumns));
      }
    }
    return piece;
  }

  // Replaces the gates with the results.
  static __device__ __forceinline__ void Gate(const Piece& values, Piece& gates) {
#pragma unroll
    for (int p = 0; p < kPiecePairs; ++p) {
      const Strip<2> gate = Activate(Activation::kSilu, Widen(gates.pairs[p]));
      const Strip<2> value = Widen(values.pairs[p]);
      gates.pairs[p] = PackPair<Element>(value[0] * gate[0], value[1] * gate[1]);
    }
  }

  __device__ __forceinline__ void AddBias(Accumulator<Outputs>& sums) const {
    const int count = arguments_.product.out_columns.count;
    const int last = (arguments_.gated ? 2 * count : count) - 2;
    const int lower_half = arguments_.gated ? count : Outputs / 2;
    const auto* bias = reinterpret_cast<const uint32_t*>(arguments_.product.bias);
#pragma unroll
    for (int i = 0; i < sums.kValues; i += 4) {
      constexpr int kHalf = Accumulator<Outputs>::kValues / 2;
      const int output = origin_.y + i / kHalf * lower_half + ColumnOf(i % kHalf);
      const Strip<2> pair = Widen(bias[min(output, last) / 2]);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums.values[i + j] += pair[j % 2];
    }
  }

  const Arguments& arguments_;
  const Schedule<Outputs>& schedule_;
  Operand<Outputs> held_ = {};
  int2 origin_ = {};
  int written_ = Outputs;  // Columns of the held tile, or kReady once the next can be held.
};

}  // namespace rondo::cuda::wide
