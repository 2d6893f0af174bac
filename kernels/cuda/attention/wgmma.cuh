// Attention's two products on Hopper's tensor cores, for a warpgroup's 64 rows. They run
// asynchronously: each of these only issues and commits one, and WaitProducts completes it.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "cute/arch/mma_sm90.hpp"
#include "cute/layout.hpp"
#include "kernels/cuda/attention/warp.cuh"

namespace rondo::cuda::attention {

inline constexpr int kPanelChannels = kSwizzleBytes / 2;

// Queries, keys or values in shared memory: panels of 64 channels, in the 128-byte swizzle that
// wgmma and the copy engine share.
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

// scores = queries * keys^T. The queries' first `Held` channels are also in registers, which spares
// shared memory's bandwidth.
template <typename Element, int Keys, int Dim, int Held>
__device__ __forceinline__ void IssueScores(
    Accumulator<Keys>& scores, const Operand<Held>& held,
    const SwizzledTile<Element, kWarpgroupRows, Dim>& queries,
    const SwizzledTile<Element, Keys, Dim>& keys) {
  wgmma::Pin(scores);
  cute::warpgroup_arrive();
#pragma unroll
  for (int channel = 0; channel < Held; channel += 16) {
    wgmma::FromRegisters<Element, wgmma::Major::K>(scores, channel > 0, &held.pairs[channel / 4],
                                                   keys.Describe(0, channel));
  }
#pragma unroll
  for (int channel = Held; channel < Dim; channel += 16) {
    wgmma::FromShared<Element>(scores, channel > 0, queries.Describe(0, channel),
                               keys.Describe(0, channel));
  }
  cute::warpgroup_commit_batch();
}

// out += weights * values.
template <typename Element, int Keys, int Dim>
__device__ __forceinline__ void IssueValues(Accumulator<Dim>& out, Operand<Keys>& weights,
                                            const SwizzledTile<Element, Keys, Dim>& values) {
  wgmma::Pin(out);
  wgmma::Pin(weights);
  cute::warpgroup_arrive();
#pragma unroll
  for (int key = 0; key < Keys; key += 16) {
    wgmma::FromRegisters<Element, wgmma::Major::MN>(out, true, &weights.pairs[key / 4],
                                                    values.Describe(key, 0));
  }
  cute::warpgroup_commit_batch();
}

// Waits until at most `Pending` products are unfinished, which completes `result`.
template <int Pending, int Columns>
__device__ __forceinline__ void WaitProducts(Accumulator<Columns>& result) {
  cute::warpgroup_wait<Pending>();
  wgmma::Pin(result);
}

}  // namespace rondo::cuda::attention
