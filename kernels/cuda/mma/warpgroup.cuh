// A warpgroup's products on Hopper's tensor cores, and the layout in which they read shared memory.
// They run asynchronously, until WaitProducts.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "cute/arch/copy_sm90_desc.hpp"
#include "cute/arch/mma_sm90.hpp"
#include "cute/layout.hpp"
#include "kernels/cuda/mma/warp.cuh"

namespace rondo::cuda {

inline constexpr int kPanelChannels = kSwizzleBytes / 2;

// A matrix in shared memory: panels of 64 channels, in the 128-byte swizzle that wgmma and TMA
// share.
template <typename Element, int Rows, int Dim>
struct alignas(1024) SwizzledTile {
  static constexpr int kPanels = Dim / kPanelChannels;
  static constexpr int kPanelBytes = Rows * kSwizzleBytes;

  __device__ Element* At(int row, int channel) {
    return &panels[channel / kPanelChannels][row]
                  [(channel % kPanelChannels) ^ (row % 8 * kPieceChannels)];
  }

  // The wgmma descriptor of what starts at a row that is a multiple of 8, and at a channel.
  __device__ uint64_t Describe(int row, int channel) const {
    constexpr uint32_t kSwizzle128 = 1U << 30;
    constexpr uint32_t kToNextEightRows = 8 * kSwizzleBytes / 16;
    constexpr uint32_t kToNextPanel = kPanelBytes / 16 << 16;
    const int offset =
        channel / kPanelChannels * kPanelBytes + row * kSwizzleBytes + channel % kPanelChannels * 2;
    const uint32_t low = kToNextPanel + SharedAddress(this) / 16 + offset / 16;
    return uint64_t{kSwizzle128 | kToNextEightRows} << 32 | low;
  }

  Element panels[kPanels][Rows][kPanelChannels];
};

// The wgmma descriptor of one such panel's rows, from `rows` on. Adding 1 moves it on by 16 bytes.
__device__ __forceinline__ uint64_t DescribeRows(const void* rows) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kToNextEightRows = uint64_t{8 * kSwizzleBytes / 16} << 32;
  // The address of a block's own shared memory also has its rank in the cluster, in higher bits.
  constexpr uint32_t kWithinBlock = (1 << 18) - 1;
  return kSwizzle128 | kToNextEightRows | (SharedAddress(rows) & kWithinBlock) / 16;
}

// Starts a TMA copy of a range of bytes, whose arrival counts towards the barrier `loaded`.
__device__ __forceinline__ void CopyBulk(void* to, const void* from, int bytes, void* loaded,
                                         Reads how) {
  using cute::TMA::CacheHintSm90;
  const auto hint = how == Reads::kOnce ? CacheHintSm90::EVICT_FIRST : CacheHintSm90::EVICT_NORMAL;
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(SharedAddress(to)),
      "l"(from), "r"(bytes), "r"(SharedAddress(loaded)), "l"(static_cast<uint64_t>(hint))
      : "memory");
}

namespace wgmma {

using cute::SM90::GMMA::Major;

template <typename Element>
using Input = std::conditional_t<std::is_same_v<Element, __half>, cute::half_t, cute::bfloat16_t>;
template <int Columns>
using Shape = cute::Shape<cute::_64, cute::Int<Columns>, cute::_16>;

template <typename Instruction, int Columns, typename... Inputs>
__device__ __forceinline__ void Issue(Accumulator<Columns>& sum, bool add,
                                      const Inputs&... inputs) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    Instruction::fma(inputs..., sum.values[I]..., static_cast<cute::SM90::GMMA::ScaleOut>(add));
  }(std::make_integer_sequence<int, Columns / 2>{});
}

// A step of 16 in a product whose left operand is in shared memory, or in registers.
template <typename Element, int Columns>
__device__ __forceinline__ void FromShared(Accumulator<Columns>& sum, bool add, uint64_t a,
                                           uint64_t b) {
  using Instruction = decltype(cute::SM90::GMMA::ss_op_selector<Input<Element>, Input<Element>,
                                                                float, Shape<Columns>>());
  Issue<Instruction>(sum, add, a, b);
}

template <typename Element, Major B, int Columns>
__device__ __forceinline__ void FromRegisters(Accumulator<Columns>& sum, bool add,
                                              const uint32_t* a, uint64_t b) {
  using Instruction =
      decltype(cute::SM90::GMMA::rs_op_selector<Input<Element>, Input<Element>, float,
                                                Shape<Columns>, Major::K, B>());
  Issue<Instruction>(sum, add, a[0], a[1], a[2], a[3], b);
}

// Keeps the compiler from moving a use of the registers across this point.
template <int Columns>
__device__ __forceinline__ void Pin(Accumulator<Columns>& tile) {
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) cute::warpgroup_fence_operand(tile.values[i]);
}
template <int Columns>
__device__ __forceinline__ void Pin(Operand<Columns>& tile) {
#pragma unroll
  for (int p = 0; p < Columns / 4; ++p) cute::warpgroup_fence_operand(tile.pairs[p]);
}

}  // namespace wgmma

// Waits until at most `Pending` products are unfinished, which completes `result`.
template <int Pending, int Columns>
__device__ __forceinline__ void WaitProducts(Accumulator<Columns>& result) {
  cute::warpgroup_wait<Pending>();
  wgmma::Pin(result);
}

}  // namespace rondo::cuda
