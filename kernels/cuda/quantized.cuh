// Reads the weights of a QuantizedMatrix: one at a time, or as the operands of tensor cores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/quantized_matrix.h"

namespace rondo::cuda {

// Where a unit has the code of a weight.
struct CodePlace {
  __device__ CodePlace(Encoding encoding, int row, int column) {
    const int index = column % QuantizedMatrix::kUnitColumns / 8;  // Among the lane's pairs.
    const int lane = row % QuantizedMatrix::kUnitRows * 4 + column % 8 / 2;
    const bool fp8 = encoding == Encoding::kFp8;
    word = fp8 ? (index / 8 * 32 + lane) * 4 + index % 8 / 2 : lane * 4 + index / 4;
    pair = index % (fp8 ? 2 : 4);
  }

  int word;
  int pair;  // Within that word.
};

// The word of a unit that has a weight's scale.
__device__ __forceinline__ int ScalePlace(const QuantizedMatrix& matrix, int row, int column) {
  const int group =
      column % QuantizedMatrix::kUnitColumns * matrix.groups / QuantizedMatrix::kUnitColumns;
  return matrix.code_bytes() / 4 + group * QuantizedMatrix::kUnitRows +
         row % QuantizedMatrix::kUnitRows;
}

// (bits & mask) | more. With two constants the compiler would take two instructions.
__device__ __forceinline__ uint32_t Select(uint32_t bits, uint32_t mask, uint32_t more) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(more));
  return result;
}

// A word's pair of FP8 codes, as the bf16 or fp16 with the same fields. Since those have a larger
// exponent bias, they equal 2^-120 or 2^-8 of the codes' values.
template <bool Fp16>
__device__ __forceinline__ uint32_t GatherFp8(uint32_t word, int pair) {
  if constexpr (Fp16) {
    if (pair == 0) return Select(word << 3, 0x3F803F80, word & 0x80008000);
    return Select(word << 7, 0x07800780, Select(word >> 1, 0x38003800, word << 4 & 0x80008000));
  } else {
    return pair == 0 ? word & 0x87F087F0 : Select(word << 4, 0x80F080F0, word >> 4 & 0x07000700);
  }
}

// A word's pair of codes, with one in each half.
__device__ __forceinline__ uint32_t PairOf(Encoding encoding, uint32_t word, int pair) {
  return encoding == Encoding::kFp8 ? GatherFp8<false>(word, pair) : word >> 4 * pair;
}

// Dequantises the code in the lower half of such a pair. `scale` is the word at ScalePlace.
__device__ __forceinline__ float WidenCode(Encoding encoding, uint32_t code, uint32_t scale) {
  constexpr uint32_t kZero = QuantizedMatrix::kZeroPointMask;
  if (encoding == Encoding::kFp8) {
    return __fmul_rn(__fmul_rn(__uint_as_float(code << 16), 0x1p120F), __uint_as_float(scale));
  }
  // 2^23 + n has n in its lowest bits.
  const float steps =
      __uint_as_float(0x4B000000 | (code & 15)) - __uint_as_float(0x4B000000 | (scale & kZero));
  return __fmul_rn(steps, __uint_as_float(scale & ~kZero));
}

// Turns a lane's words into pairs of scaled weights in bf16 or fp16. A scale of FP8 must be
// below kMaxFragmentScale. A weight is within a rounding of what ReadRows gives. With 4 bits, the
// scale is rounded to that dtype first, which is how checkpoints store it.
template <Encoding Format, bool Fp16>
class FragmentWidener {
 public:
  static constexpr int kPairsPerWord = Format == Encoding::kFp8 ? 2 : 4;

  __device__ void SetScale(uint32_t word) {
    constexpr uint32_t kZero = QuantizedMatrix::kZeroPointMask;
    if constexpr (Format == Encoding::kFp8) {
      // Makes up for the wider exponent's bias. A second term keeps all of an fp32 scale.
      const float scale = __uint_as_float(word) * (Fp16 ? 0x1p8F : 0x1p120F);
      scale_ = Splat(scale);
      other_ = Splat(scale - __low2float(scale_));
    } else {
      scale_ = Splat(__uint_as_float(word & ~kZero));
      other_ = AsPair(kIntegers | (word & kZero) * 0x00010001);
    }
  }

  // For an FP8 scale that has been split as SetScale would. The word's halves are the two terms.
  __device__ void SetTerms(uint32_t word) {
    scale_ = Pair(AsPair(word).x, AsPair(word).x);
    other_ = Pair(AsPair(word).y, AsPair(word).y);
  }

  // `pair` must be a constant.
  __device__ uint32_t Widen(uint32_t word, int pair) const {
    Pair weights;
    if constexpr (Format == Encoding::kFp8) {
      const Pair tiny = AsPair(GatherFp8<Fp16>(word, pair));
      weights = __hfma2(tiny, scale_, __hmul2_rn(tiny, other_));
    } else {
      const Pair integers = AsPair(Select(word >> (4 * pair), 0x000F000F, kIntegers));
      weights = __hmul2_rn(__hsub2_rn(integers, other_), scale_);
    }
    return reinterpret_cast<const uint32_t&>(weights);
  }

 private:
  using Pair = std::conditional_t<Fp16, __half2, __nv_bfloat162>;

  // Two copies of 1024 in fp16, or of 128 in bf16. The lowest bit of either is worth 1, so an OR
  // with a small integer adds that integer.
  static constexpr uint32_t kIntegers = Fp16 ? 0x64006400 : 0x43004300;

  static __device__ Pair AsPair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }

  static __device__ Pair Splat(float x) {
    if constexpr (Fp16) {
      return __float2half2_rn(x);
    } else {
      return __float2bfloat162_rn(x);
    }
  }

  Pair scale_;
  Pair other_;  // What an FP8 scale_ leaves out, or kIntegers plus the zero point.
};

}  // namespace rondo::cuda
