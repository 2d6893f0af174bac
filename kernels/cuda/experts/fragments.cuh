// What this folder's grouped GEMMs share: how a thread reads and dequantises ("widens") its weights
// from a panel, gathers its inputs, and stores its sums. panels.h defines band, panel, slab and
// item.
//
// Precision. A quantised weight is scaled and rounded to the activations' dtype, as if the
// checkpoint had been dequantised beforehand. Activations are never quantised.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/experts/arguments.h"
#include "kernels/cuda/mma/warp.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/quantized.cuh"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda::experts {

// A thread's codes of a slab.
template <typename Element, Encoding Codes>
struct Slab {
  static constexpr int kBytes = SlabBytes(Codes, sizeof(Element));
  using Vector = std::conditional_t<(kBytes < sizeof(uint4)), uint2, uint4>;
  static constexpr int kVectors = kBytes / sizeof(Vector);
  static constexpr int kPerPanel = PanelColumns(Codes) / kSlabColumns;
  static constexpr int kCodeBytes = kPerPanel * kBandThreads * kBytes;  // Of a panel.

  static __device__ __forceinline__ Slab Load(const std::byte* panel, int slab, int thread) {
    Slab codes;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      reinterpret_cast<Vector*>(codes.words)[i] =
          reinterpret_cast<const Vector*>(panel)[(slab * kVectors + i) * kBandThreads + thread];
    }
    return codes;
  }

  alignas(Vector) uint32_t words[kBytes / sizeof(uint32_t)];
};

// The words with the scales of a pair's two rows.
template <typename Codes>
__device__ __forceinline__ uint2 LoadScales(const PanelLayout& layout, const std::byte* panel,
                                            int slab, int pair) {
  return *reinterpret_cast<const uint2*>(panel + Codes::kCodeBytes +
                                         layout.ScaleOffset(slab, pair));
}

// Turns a thread's codes into the A operands of two MMAs, for 16-bit elements.
template <typename Element, Encoding Codes>
class SlabWidener {
 public:
  // Call it before each slab of a panel, in order.
  __device__ __forceinline__ void ReadScales(const PanelLayout& layout, const std::byte* panel,
                                             int slab, int thread) {
    if (Codes == Encoding::kFp8 && slab > 0) return;
    const uint2 words = LoadScales<Slab<Element, Codes>>(layout, panel, slab, thread / 4);
    if constexpr (Codes == Encoding::kFp8) {
      rows_[0].SetTerms(words.x);
      rows_[1].SetTerms(words.y);
    } else {
      rows_[0].SetScale(words.x);
      rows_[1].SetScale(words.y);
    }
  }

  __device__ __forceinline__ uint32_t Item(const Slab<Element, Codes>& codes, int i) const {
    return rows_[i % 2].Widen(codes.words[i / Row::kPairsPerWord], i % Row::kPairsPerWord);
  }

 private:
  using Row = FragmentWidener<Codes, std::is_same_v<Element, __half>>;

  Row rows_[2];
};

template <typename Element>
class SlabWidener<Element, Encoding::kFloat> {
 public:
  __device__ void ReadScales(const PanelLayout& /*layout*/, const std::byte* /*panel*/,
                             int /*slab*/, int /*thread*/) {}
  __device__ uint32_t Item(const Slab<Element, Encoding::kFloat>& codes, int i) const {
    return codes.words[i];
  }
};

// By a block's first four warps: adds a panel's product with `tokens` tokens to the sums. Their
// inputs lie in shared memory, at input(token, column).
template <typename Element, Encoding Codes, int MostTokens, typename Input>
__device__ __forceinline__ void MultiplyPanel(const PanelLayout& layout, const std::byte* panel,
                                              int tokens, Input input, float* sums) {
  using SlabCodes = Slab<Element, Codes>;
  const int lane = threadIdx.x % 32;
  SlabCodes codes[SlabCodes::kPerPanel];
#pragma unroll
  for (int slab = 0; slab < SlabCodes::kPerPanel; ++slab) {
    codes[slab] = SlabCodes::Load(panel, slab, threadIdx.x);
  }
  SlabWidener<Element, Codes> widener;
#pragma unroll
  for (int slab = 0; slab < SlabCodes::kPerPanel; ++slab) {
    uint32_t weights[kSlabItems];
    widener.ReadScales(layout, panel, slab, threadIdx.x);
#pragma unroll
    for (int i = 0; i < kSlabItems; ++i) weights[i] = widener.Item(codes[slab], i);
#pragma unroll
    for (int token = 0; token < MostTokens; token += 8) {
      if (token >= tokens) break;
      uint32_t in[4];
      LoadMatrices(in, input(token + lane % 8, slab * kSlabColumns + lane / 8 * 8));
      Mma<Element>(sums + token / 2, weights, in);
      Mma<Element>(sums + token / 2, weights + 4, in + 2);
    }
  }
}

__device__ __forceinline__ Tile LoadTile(const ProductArguments& arguments, int index) {
  if (index >= arguments.most_tiles) return {};
  if (arguments.tiles == nullptr) {
    const int per_head = CeilDiv(arguments.rows, arguments.tile_size);
    const int first = index % per_head * arguments.tile_size;
    return {index / per_head, first, min(arguments.tile_size, arguments.rows - first)};
  }
  const int4 tile = __ldcg(reinterpret_cast<const int4*>(arguments.tiles + index));
  return {tile.x, tile.y, tile.z};
}

__device__ __forceinline__ int InputRow(const ProductArguments& arguments, int position) {
  return arguments.tokens == nullptr ? position : __ldcg(arguments.tokens + position);
}

// The 16 bytes at an offset in each token's inputs. Bytes past the inputs' end become zeros,
// because the columns that follow may hold NaN.
struct InputPiece {
  __device__ InputPiece(int wanted_offset, int input_bytes)
      : bytes(min(max(input_bytes - wanted_offset, 0), 16)),
        offset(bytes > 0 ? wanted_offset : 0) {}

  // Starts the copy. This and the stores below are in PTX because from C++ the compiler would
  // branch around each one, and keep each row's 64-bit offset in registers.
  __device__ __forceinline__ void CopyIf(bool wanted, uint32_t to, const std::byte* rows, int row,
                                         int row_bytes) const {
    asm volatile(
        "{ .reg .pred p; .reg .b64 from; setp.ne.b32 p, %5, 0; mad.wide.s32 from, %2, %3, %1;"
        "@p cp.async.cg.shared.global [%0], [from], 16, %4; }" ::"r"(to),
        "l"(rows + offset), "r"(row), "r"(row_bytes), "r"(bytes), "r"(int{wanted})
        : "memory");
  }

  int bytes;
  int offset;
};

// As InputPiece::CopyIf, for 16 bytes that lie within the inputs, so many `pieces` past `from`.
__device__ __forceinline__ void CopyWholePieceIf(bool wanted, uint32_t to, const std::byte* from,
                                                 int pieces) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 from; setp.ne.b32 p, %3, 0; mad.wide.u32 from, %2, 16, %1;"
      "@p cp.async.cg.shared.global [%0], [from], 16; }" ::"r"(to),
      "l"(from), "r"(pieces), "r"(int{wanted})
      : "memory");
}

__device__ __forceinline__ void StoreWordIf(bool wanted, std::byte* to, uint32_t word) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1; }" ::"l"(to),
               "r"(word), "r"(int{wanted}));
}

__device__ __forceinline__ void StoreWordsIf(bool wanted, std::byte* to, uint32_t first,
                                             uint32_t second) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(to),
      "r"(first), "r"(second), "r"(int{wanted}));
}

template <typename Element>
__device__ __forceinline__ void StoreIf(bool wanted, std::byte* to, float value) {
  if constexpr (std::is_same_v<Element, float>) {
    if (wanted) *reinterpret_cast<float*>(to) = value;
  } else {
    const auto bits = static_cast<uint16_t>(PackPair<Element>(value, 0));
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1; }" ::"l"(to),
                 "h"(bits), "r"(int{wanted}));
  }
}

template <typename Element>
__device__ __forceinline__ void StoreIf(bool wanted, std::byte* to, float first, float second) {
  if constexpr (std::is_same_v<Element, float>) {
    if (wanted) *reinterpret_cast<float2*>(to) = {first, second};
  } else {
    StoreWordIf(wanted, to, PackPair<Element>(first, second));
  }
}

__device__ __forceinline__ float SwiGlu(float gate, float up) {
  return gate * QuickSigmoid(gate) * up;
}
__device__ __forceinline__ float ReluSquared(float x) { return x < 0 ? 0 : x * x; }

// Applies the activation to a thread's sums for the first Tokens of a tile, and stores them. They
// lie as an MMA leaves them: for every 8 tokens, two tokens of its pair's first row and then of its
// second.
template <typename Element, int Tokens>
__device__ __forceinline__ void StoreSums(const ProductArguments& arguments, const Tile& tile,
                                          int band, int thread, const float* sums) {
  const PanelLayout& layout = arguments.weights.layout;
  const int output = (band * kBandPairs + thread / 4) * (layout.gated ? 1 : 2);
  const int count = output < layout.outputs ? tile.count - thread % 4 * 2 : 0;
  std::byte* const first = arguments.out + tile.expert * arguments.out_head_bytes +
                           int64_t{tile.first + thread % 4 * 2} * arguments.out_row_bytes +
                           output * sizeof(Element);
  const auto for_each_token = [&](auto store) {
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      const int token = i / 2 * 8 + i % 2;
      const float* sum = sums + i / 2 * 4 + i % 2;
      store(token < count, first + int64_t{token} * arguments.out_row_bytes, sum[0], sum[2]);
    }
  };
  if (arguments.epilogue == Epilogue::kSwiGlu) {
    for_each_token([](bool wanted, std::byte* to, float gate, float up) {
      StoreIf<Element>(wanted, to, SwiGlu(gate, up));
    });
  } else if (arguments.epilogue == Epilogue::kReluSquared) {
    for_each_token([](bool wanted, std::byte* to, float a, float b) {
      StoreIf<Element>(wanted, to, ReluSquared(a), ReluSquared(b));
    });
  } else {
    for_each_token(
        [](bool wanted, std::byte* to, float a, float b) { StoreIf<Element>(wanted, to, a, b); });
  }
}

// Calls launch<Encoding>().
template <typename Launch>
cudaError_t WithEncoding(const ProductArguments& arguments, Launch launch) {
  const Encoding encoding = arguments.weights.layout.encoding;
  if (encoding == Encoding::kFloat) return launch.template operator()<Encoding::kFloat>();
  return encoding == Encoding::kFp8 ? launch.template operator()<Encoding::kFp8>()
                                    : launch.template operator()<Encoding::kInt4>();
}

}  // namespace rondo::cuda::experts
