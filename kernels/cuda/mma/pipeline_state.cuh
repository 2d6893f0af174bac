#pragma once

namespace rondo::cuda {

// A producer's or a consumer's place in a ring of shared-memory stages. It is CUTLASS's
// PipelineState, for a number of stages that may be known only at run time.
//
// A consumer waits on the stage's `loaded` mbarrier with `phase`. A producer waits on its
// `consumed` mbarrier with `phase ^ 1`, which passes at once on the first lap.
struct PipelineState {
  __device__ void Advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    phase ^= 1;
  }

  int stage = 0;
  int phase = 0;
};

}  // namespace rondo::cuda
