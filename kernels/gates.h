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
  if (!IsStateSpace(op.spec.family) && op.spec.gate == Gate::kLog) return {};
  return {.rate = op.rate[head], .bias = op.dt_bias[index]};
}

// The log-decay of every family but `rwkv7` and the state-space ones.
RONDO_HOST_DEVICE float LogDecay(const OperatorSpec& spec, GateParameters gate, float g) {
  if (spec.gate == Gate::kLog) return g;
  if (spec.gate == Gate::kSoftplus) return -gate.rate * Softplus(g + gate.bias);
  return spec.lower_bound * Sigmoid(gate.rate * (g + gate.bias));
}

// The weight of a step's update, or in `mamba3` the token's share of it. 1 if there is no beta.
RONDO_HOST_DEVICE float Beta(const OperatorSpec& spec, float beta) {
  if (!HasBeta(spec.family)) return 1;
  return spec.beta_as_given ? beta : spec.beta_scale * Sigmoid(beta);
}

// The step size of a state-space family.
RONDO_HOST_DEVICE float ClampedStep(const OperatorSpec& spec, float biased_dt) {
  return fminf(fmaxf(Softplus(biased_dt), spec.dt_min), spec.dt_max);
}

struct HeadGates {
  float log_decay;
  float beta;
};

// Both coefficients of a family with one decay a head.
RONDO_HOST_DEVICE HeadGates GatesOfHead(const OperatorSpec& spec, GateParameters gate, float g,
                                        float beta) {
  if (!IsStateSpace(spec.family)) return {LogDecay(spec, gate, g), Beta(spec, beta)};
  const float step = ClampedStep(spec, g + gate.bias);
  return {-gate.rate * step, step};
}

}  // namespace rondo
