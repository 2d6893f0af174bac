// The second launch of decode: merges the parts of each row's splits, and gates the result.
//
// Work. threadIdx.x picks four channels of a row's output, and threadIdx.y every blockDim.y-th
// bundle of splits. The order of the merge is fixed (splits.h), so the block's shape changes no
// bit.
#include <algorithm>

#include "kernels/cuda/attention/part.cuh"
#include "kernels/cuda/overlap.cuh"

namespace rondo::cuda::attention {
namespace {

constexpr int kMergeThreads = 64;
constexpr int kMaxMergeWays = 8;

// Merges `count` consecutive parts in order. All of their loads are in flight at once.
__device__ __forceinline__ Part MergeBundle(const float* first, int count, int dim, int channel) {
  if (count == 1) return Part::Load(first, dim, channel);
  Part parts[kBundleSplits];
#pragma unroll
  for (int i = 0; i < kBundleSplits; ++i) {
    parts[i] = Part::Load(first + min(i, count - 1) * PartFloats(dim), dim, channel);
  }
#pragma unroll
  for (int i = 1; i < kBundleSplits; ++i) parts[0].Merge(i < count ? parts[i] : Part{});
  return parts[0];
}

template <typename Element>
__global__ void __launch_bounds__(kMergeThreads* kMaxMergeWays)
    MergeSplits(const __grid_constant__ DecodeArguments arguments) {
  extern __shared__ Part bundles[][kMergeThreads];
  const AttentionSpec& spec = arguments.layer.spec;
  const int row = blockIdx.x;
  const int column = (blockIdx.y * kMergeThreads + threadIdx.x) * Part::kChannels;
  const int head = min(column / spec.head_dim, spec.query_heads - 1);
  const int channel = column % spec.head_dim;
  const TokenPlace place = arguments.places[row];
  const Splits splits = arguments.rule.At(spec, place.position);
  const int count = place.pages == nullptr ? 0 : CeilDiv(splits.count, kBundleSplits);
  const bool merged = arguments.Bundles(splits);
  const int ways = min(count, static_cast<int>(blockDim.y));
  const int way = threadIdx.y;
  // Branching on `count` makes the compiler do its divisions before the wait, not after.
  if (count == 0) return AwaitPredecessor();
  if (way >= ways) return;
  AwaitPredecessor();

  const Output<Element> output(arguments, row, head, channel);
  Part total;
#pragma unroll 1
  for (int first = 0; first < count; first += ways) {
    const int split = (first + way) * kBundleSplits;
    if (split < splits.count) {
      bundles[way][threadIdx.x] = MergeBundle(arguments.PartAt(row, head, split),
                                              merged ? 1 : min(splits.count - split, kBundleSplits),
                                              spec.head_dim, channel);
    }
    __syncthreads();
    if (way == 0) {
#pragma unroll 2
      for (int i = 0; i < min(ways, count - first); ++i) total.Merge(bundles[i][threadIdx.x]);
    }
    if (first + ways < count) __syncthreads();
  }
  if (way == 0 && column < spec.query_heads * spec.head_dim) output.Write(total);
}

}  // namespace

cudaError_t LaunchMerge(const DecodeArguments& arguments, const Gpu& gpu, Queue queue) {
  const AttentionSpec& spec = arguments.layer.spec;
  const dim3 grid(arguments.rows.count,
                  CeilDiv(spec.query_heads * spec.head_dim, kMergeThreads * Part::kChannels));
  // Threads share an output's bundles only if there are too few outputs to fill the GPU.
  const int spare_ways = kMaxMergeWays * gpu.multiprocessors / (grid.x * grid.y);
  const int max_bundles = CeilDiv(arguments.rule.max_splits, kBundleSplits);
  const int ways = std::clamp(std::min(spare_ways, max_bundles), 1, kMaxMergeWays);
  return LaunchKernel(
      arguments.rows.dtype == DType::kBf16 ? MergeSplits<__nv_bfloat16> : MergeSplits<__half>,
      {.grid = grid,
       .block = dim3(kMergeThreads, ways),
       .shared_bytes = ways * kMergeThreads * sizeof(Part),
       .stream = queue.stream,
       .overlaps = queue.overlaps},
      arguments);
}

}  // namespace rondo::cuda::attention
