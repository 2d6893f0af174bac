// Finds the stages of a network that need no kernel of their own in a decode.
#pragma once

#include <vector>

#include "kernels/cuda/launch.h"
#include "kernels/network.h"

namespace rondo::cuda {

enum class Fused {
  kNo,
  // The last kernel before it does its work:
  //
  //   Project, Convolve   Project, Modulate (SwiGLU)   Recur, Modulate (a norm of each head)
  //   Experts, Normalize   Project, Normalize (that only adds)   Project, Pointwise, Pointwise
  kIntoPrevious,
  // It is a DeferredNorm, which the stage before starts and the stage after finishes:
  //
  //   Project, Normalize, Project   Recur, Modulate (one norm of all heads), Project
  //   Project, Normalize, Experts
  kIntoBoth,
};

// Returns how each stage is fused. It looks only at what stages read and write, so it serves any
// architecture.
std::vector<Fused> PlanFusion(const Network& network, const Gpu& gpu);

}  // namespace rondo::cuda
