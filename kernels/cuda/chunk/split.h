// How a long segment is cut in time, so that a layer with few heads still fills the GPU.
//
// Each span but the last is first summarised as the map S -> S M + E that it applies to a state.
// The maps are chained, and then all spans run at once, each from its true start.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.h"

namespace rondo::cuda {

// Whether a layer with a chunk scan splits its long segments. Splitting more than doubles the work,
// and may not depend on the batch, so only layers that are far from filling the GPU do it.
// `rwkv7` and `mamba3` never do.
bool SplitsTime(const OperatorSpec& spec, const Gpu& gpu);

// The length of the shortest segment that such a layer splits.
int ShortestSplit(const OperatorSpec& spec);

// The most spans whose workspace fits.
int MostSpans(const OperatorSpec& spec);

// The number of spans with the least predicted time, summaries and chain included. It is 1 exactly
// when the layer does not split or the segment is too short.
int ChooseSpans(const OperatorSpec& spec, const Gpu& gpu, int tokens);

// LaunchChunkScan for a batch of one segment, of length longest_segment, in 2 to MostSpans spans.
cudaError_t LaunchSplitChunkScan(const Batch& batch, const ScanNorm& norm, int spans,
                                 cudaStream_t stream);

}  // namespace rondo::cuda
