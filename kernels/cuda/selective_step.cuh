// The arithmetic of a `mamba1` step, for mamba1.cu and selective_scan.cu. The latter has the
// recurrence.
#pragma once

#include "kernels/cuda/quick_gates.cuh"

namespace rondo::cuda {

// 2^y for y <= 0. Near 0 the hardware's result is biased, which a slow decay would add up over
// thousands of steps, so there a series takes over.
__device__ __forceinline__ float DecayFactor(float y) {
  constexpr float kLn2 = 1 / kLog2E;
  const float series = __fmaf_rn(y, __fmaf_rn(y, kLn2 * kLn2 / 2, kLn2), 1);
  return y > -1.0F / 256 ? series : Exp2(y);
}

// log(1 + e^x), to fp32's accuracy in a third of log1pf's instructions. With e = e^-|x|, log(1 + e)
// is 2 artanh(z), where z = e / (2 + e) is at most a third.
__device__ __forceinline__ float QuickSoftplus(float x) {
  const float e = Exp2(__fmul_rn(fabsf(x), -kLog2E));
  const float z = __fdividef(e, 2 + e);
  float series = 2.0F / 13;
#pragma unroll
  for (int power = 11; power > 0; power -= 2) {
    series = __fmaf_rn(series, __fmul_rn(z, z), 2 / static_cast<float>(power));
  }
  return __fmaf_rn(series, z, fmaxf(x, 0));
}

__device__ __forceinline__ float RowStepSize(const OperatorSpec& spec, float biased_dt) {
  return fminf(fmaxf(QuickSoftplus(biased_dt), spec.dt_min), spec.dt_max);
}

// One element of the state after a step. Its `rate` is -A, in base 2.
__device__ __forceinline__ float StepElement(float state, float rate, float size, float key,
                                             float update) {
  return __fmaf_rn(key, update, __fmul_rn(state, DecayFactor(__fmul_rn(rate, size))));
}

// A row's output, from `sum`, its product with the query. `skip` is the row's D.
__device__ __forceinline__ float RowOutput(const OperatorSpec& spec, float sum, float skip,
                                           float x) {
  return __fmaf_rn(skip, x, __fmul_rn(sum, spec.q_scale));
}

}  // namespace rondo::cuda
