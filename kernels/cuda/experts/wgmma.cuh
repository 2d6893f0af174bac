// wgmma for every multiple of 16 tokens that a wide tile can have. CuTe's selector knows some of
// those widths only with its extended shapes, so they are named here.
#pragma once

#include "kernels/cuda/mma/warpgroup.cuh"
// This must follow the header above. Enabling all of CuTe's extended shapes instead would take far
// longer to compile.
#include "cute/arch/mma_sm90_gmma_ext.hpp"

namespace rondo::cuda::experts {

template <typename Element, int Columns>
constexpr auto InstructionFor() {
  namespace gmma = cute::SM90::GMMA;
  constexpr auto kK = gmma::Major::K;
  constexpr bool kFp16 = std::is_same_v<Element, __half>;
  if constexpr (Columns == 48) {
    return std::conditional_t<kFp16, gmma::MMA_64x48x16_F32F16F16_RS<kK, kK>,
                              gmma::MMA_64x48x16_F32BF16BF16_RS<kK, kK>>{};
  } else if constexpr (Columns == 80) {
    return std::conditional_t<kFp16, gmma::MMA_64x80x16_F32F16F16_RS<kK, kK>,
                              gmma::MMA_64x80x16_F32BF16BF16_RS<kK, kK>>{};
  } else if constexpr (Columns == 112) {
    return std::conditional_t<kFp16, gmma::MMA_64x112x16_F32F16F16_RS<kK, kK>,
                              gmma::MMA_64x112x16_F32BF16BF16_RS<kK, kK>>{};
  } else if constexpr (Columns == 144) {
    return std::conditional_t<kFp16, gmma::MMA_64x144x16_F32F16F16_RS<kK, kK>,
                              gmma::MMA_64x144x16_F32BF16BF16_RS<kK, kK>>{};
  } else {
    return gmma::rs_op_selector<wgmma::Input<Element>, wgmma::Input<Element>, float,
                                wgmma::Shape<Columns>>();
  }
}

// As wgmma::FromRegisters, but it adds only to the first Columns of the sums.
template <typename Element, int Columns, int AllColumns>
__device__ __forceinline__ void MultiplyFirstColumns(Accumulator<AllColumns>& sums,
                                                     const uint32_t* a, uint64_t b) {
  using Instruction = decltype(InstructionFor<Element, Columns>());
  [&]<int... I>(std::integer_sequence<int, I...>) {
    Instruction::fma(a[0], a[1], a[2], a[3], b, sums.values[I]...);
  }(std::make_integer_sequence<int, Columns / 2>{});
}

}  // namespace rondo::cuda::experts
