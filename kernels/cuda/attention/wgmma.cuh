// Attention's two products on Hopper's tensor cores, for a warpgroup's 64 rows. They run
// asynchronously: each of these only issues and commits one, and WaitProducts completes it.
#pragma once

#include "kernels/cuda/attention/warp.cuh"
#include "kernels/cuda/mma/warpgroup.cuh"

namespace rondo::cuda::attention {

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

}  // namespace rondo::cuda::attention
