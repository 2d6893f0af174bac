// From raw inputs to the coefficients of one step, in fp32. Shared by the CPU and CUDA kernels.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/operator_view.h"

#ifdef __CUDACC__
#define RONDO_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define RONDO_HOST_DEVICE inline
#endif

namespace rondo {

inline constexpr float kNormEpsilon = 1e-6F;

RONDO_HOST_DEVICE float Sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Past 20 the result rounds to x, and exp would soon overflow.
RONDO_HOST_DEVICE float Softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

RONDO_HOST_DEVICE float InverseNorm(float sum_of_squares) {
#ifdef __CUDA_ARCH__
  return rsqrtf(sum_of_squares + kNormEpsilon);
#else
  return 1 / sqrtf(sum_of_squares + kNormEpsilon);
#endif
}

// The learned values behind one gate: of a head, or of one channel of a head.
struct GateParameters {
  float rate = 0;
  float bias = 0;
};

// `index` is the gate's place in dt_bias.
RONDO_HOST_DEVICE GateParameters LoadGateParameters(const OperatorView& op, int head,
                                                    int64_t index) {
  if (op.spec.family != Family::kSsd && op.spec.gate == Gate::kLog) return {};
  return {.rate = op.rate[head], .bias = op.dt_bias[index]};
}

// The log-decay of every family but `ssd`.
RONDO_HOST_DEVICE float LogDecay(const OperatorSpec& spec, GateParameters gate, float g) {
  if (spec.gate == Gate::kLog) return g;
  if (spec.gate == Gate::kSoftplus) return -gate.rate * Softplus(g + gate.bias);
  return spec.lower_bound * Sigmoid(gate.rate * (g + gate.bias));
}

// The weight of a step's update in every family but `ssd`.
RONDO_HOST_DEVICE float Beta(const OperatorSpec& spec, float beta) {
  return HasDeltaRule(spec.family) ? spec.beta_scale * Sigmoid(beta) : 1;
}

struct HeadGates {
  float log_decay;
  float beta;
};

// Both coefficients of a family with one decay a head.
RONDO_HOST_DEVICE HeadGates GatesOfHead(const OperatorSpec& spec, GateParameters gate, float g,
                                        float beta) {
  if (spec.family != Family::kSsd) return {LogDecay(spec, gate, g), Beta(spec, beta)};
  const float step = fminf(fmaxf(Softplus(g + gate.bias), spec.dt_min), spec.dt_max);
  return {-gate.rate * step, step};
}

}  // namespace rondo
