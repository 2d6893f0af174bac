// The gates of kernels/gates.h in base 2, on the special-function unit. They keep five digits,
// where the products that use them keep three.
#pragma once

#include "kernels/operator.h"

namespace rondo::cuda {

inline constexpr float kLog2E = 1.44269504F;

// Within 2 ulp; results below the normal range become 0.
__device__ __forceinline__ float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 1 / (1 + 2^-y).
__device__ __forceinline__ float Sigmoid2(float y) {
  float sigmoid;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + Exp2(-y)));
  return sigmoid;
}

// log2(1 + 2^y). Slow gates need its relative accuracy far below 0, where 1 + 2^y rounds too much.
__device__ __forceinline__ float Softplus2(float y) {
  const float e = Exp2(-fabsf(y));
  float log;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(log) : "f"(1 + e));
  return fmaxf(y, 0) + (e < 1.0F / 128 ? e * (kLog2E - kLog2E / 2 * e) : log);
}

// `gate` is spec.gate, which a caller may know at compile time. `bias` is in base 2.
__device__ __forceinline__ float LogDecay2(Gate gate, const OperatorSpec& spec, float rate,
                                           float bias, float g) {
  if (gate == Gate::kLog) return g * kLog2E;
  const float y = g * kLog2E + bias;
  if (gate == Gate::kSoftplus) return -rate * Softplus2(y);
  return spec.lower_bound * kLog2E * Sigmoid2(rate * y);
}

__device__ __forceinline__ float QuickBeta(const OperatorSpec& spec, float beta) {
  return spec.beta_as_given ? beta : spec.beta_scale * Sigmoid2(beta * kLog2E);
}

// The decay rate of a token of `mamba3`.
__device__ __forceinline__ float TokenRate(const OperatorSpec& spec, float a) {
  const float softplus = fmaxf(a, 0) + Softplus2(-fabsf(a) * kLog2E) * (1 / kLog2E);
  const float heavy_tail = a >= 0 ? 1 + a : __fdividef(1, 1 - a);
  return fmaxf(spec.gate == Gate::kSoftplus ? softplus : heavy_tail, spec.min_rate);
}

// The step size of a state-space family.
__device__ __forceinline__ float StepSize(const OperatorSpec& spec, float bias, float dt) {
  return fminf(fmaxf(Softplus2(dt * kLog2E + bias) * (1 / kLog2E), spec.dt_min), spec.dt_max);
}

}  // namespace rondo::cuda
