// A thread's strip of neighbouring columns: 8 where the sizes allow vector loads, otherwise 1.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/quick_gates.cuh"
#include "kernels/network.h"

namespace rondo::cuda {

// A strip as it lies in memory. It is plain words, which the compiler moves with the widest
// instructions.
template <typename Element, int Width>
struct Packed {
  using Word = std::conditional_t<Width != 1, uint4,
                                  std::conditional_t<sizeof(Element) == 2, uint16_t, uint32_t>>;
  Word words[Width * sizeof(Element) / sizeof(Word)];
};

template <int Width>
struct Strip {
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  float values[Width];
};

// The strip whose values are at(0), at(1) and so on.
template <int Width, typename At>
__device__ __forceinline__ Strip<Width> MakeStrip(At at) {
  Strip<Width> strip;
#pragma unroll
  for (int i = 0; i < Width; ++i) strip[i] = at(i);
  return strip;
}

// Four floats, which one instruction loads or stores.
using Quad = Strip<4>;

__device__ __forceinline__ Quad ToQuad(float4 x) { return {x.x, x.y, x.z, x.w}; }
__device__ __forceinline__ float4 ToFloat4(const Quad& x) { return {x[0], x[1], x[2], x[3]}; }

__device__ __forceinline__ Quad LoadQuad(const float* from) {
  return ToQuad(*reinterpret_cast<const float4*>(from));
}

// How strips of one element type and width move between memory and fp32.
template <typename ElementType, int Width>
struct Format {
  using Element = ElementType;
  using Bits = Packed<Element, Width>;
  using Values = Strip<Width>;
  using Fp32 = Format<float, Width>;
  static constexpr int kWidth = Width;

  // Separate from Widen, so that several loads can be in flight before the first is needed.
  static __device__ Bits Fetch(const void* from) { return *static_cast<const Bits*>(from); }

  static __device__ Values Widen(const Bits& bits) {
    if constexpr (std::is_same_v<Element, __nv_bfloat16> && Width > 1) {
      // Converting each element would take half as many instructions again.
      const auto* pairs = reinterpret_cast<const uint32_t*>(&bits);
      return MakeStrip<Width>([&](int i) {
        return __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000U);
      });
    } else {
      const auto* elements = reinterpret_cast<const Element*>(&bits);
      return MakeStrip<Width>([&](int i) { return static_cast<float>(elements[i]); });
    }
  }

  static __device__ Values Load(const void* from) { return Widen(Fetch(from)); }

  static __device__ void Store(const Values& values, void* to) {
    Bits bits;
#pragma unroll
    for (int i = 0; i < Width; ++i) reinterpret_cast<Element*>(&bits)[i] = Element(values[i]);
    *static_cast<Bits*>(to) = bits;
  }
};

// Calls launch(Format) for ranges of `columns` columns.
template <typename Launch>
cudaError_t WithFormat(DType dtype, int columns, Launch launch) {
  const auto with = [&]<typename Element>(Element /*zero*/) {
    return columns % kColumnAlignment == 0 ? launch(Format<Element, kColumnAlignment>{})
                                           : launch(Format<Element, 1>{});
  };
  if (dtype == DType::kFp32) return with(float{});
  return dtype == DType::kBf16 ? with(__nv_bfloat16{}) : with(__half{});
}

// Calls launch(Format, Format of the input) for a Modulate. Only fp16 ever has an fp32 input.
template <typename Launch>
cudaError_t WithModulateFormats(DType dtype, int columns, bool fp32_in, Launch launch) {
  return WithFormat(dtype, columns, [&]<typename F>(F format) {
    if constexpr (std::is_same_v<typename F::Element, __half>) {
      if (fp32_in) return launch(format, typename F::Fp32{});
    }
    return launch(format, format);
  });
}

__device__ __forceinline__ float QuickSigmoid(float x) { return Sigmoid2(x * kLog2E); }

template <int Width>
__device__ __forceinline__ Strip<Width> Activate(Activation activation, const Strip<Width>& x) {
  if (activation == Activation::kIdentity) return x;
  // NaN stays NaN.
  if (activation == Activation::kRelu)
    return MakeStrip<Width>([&](int i) { return x[i] < 0 ? 0 : x[i]; });
  const bool silu = activation == Activation::kSilu;
  return MakeStrip<Width>([&](int i) { return QuickSigmoid(x[i]) * (silu ? x[i] : 1); });
}

}  // namespace rondo::cuda
