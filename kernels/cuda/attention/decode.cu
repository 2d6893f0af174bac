// Decode attention in 16 bits, for every GPU from sm_80 up.
//
// Work. An item is one split (splits.h) of one head tile of one row. A fixed grid deals the batch's
// items out in turn. The tile's query heads are the rows of one mma, so their keys are read once.
// Each warp streams a quarter of every step's keys through buffers of its own, and the warps meet
// only at the end of an item, to merge their parts. A second launch merges the parts of the splits.
//
// Precision. Weights are rounded to the dtype for their product with the values. All sums are fp32,
// in an order that follows from the splits.
#include <algorithm>

#include "kernels/cuda/attention/warp.cuh"

namespace rondo::cuda::attention {
namespace {

constexpr int kDecodeWarps = 4;
constexpr int kDecodeThreads = 32 * kDecodeWarps;

template <typename Element, int Dim>
struct DecodeShared {
  static constexpr int kWarpKeys = StepKeys(Dim) / kDecodeWarps;
  static_assert(kPageTokens % kWarpKeys == 0);

  struct Buffers {
    PaddedTile<Element, kWarpKeys, Dim> keys;
    PaddedTile<Element, kWarpKeys, Dim> values;
  };

  PaddedTile<Element, kMmaRows, Dim> queries;
  union {
    Buffers buffers;
    float parts[kMmaRows][PartFloats(Dim)];
  } warps[kDecodeWarps];
};

struct Item {
  TokenPlace place;
  int row;
  int key_head;
  int first_head;
  int heads;
  int split;
  int begin;  // Keys.
  int end;
};

// `index` counts the row's items.
__device__ Item MakeItem(const DecodeArguments& arguments, int row, int index) {
  const AttentionSpec& spec = arguments.layer.spec;
  const TokenPlace place = arguments.places[row];
  const Splits splits = arguments.rule.At(spec, place.position);
  const int split = index / HeadTiles(spec);
  const int tile = index % HeadTiles(spec);
  const int key_head = tile % spec.key_heads;
  const int in_group = tile / spec.key_heads * kMmaRows;
  const int begin = splits.begin + split * splits.keys;
  return {.place = place,
          .row = row,
          .key_head = key_head,
          .first_head = key_head * GroupSize(spec) + in_group,
          .heads = min(kMmaRows, GroupSize(spec) - in_group),
          .split = split,
          .begin = begin,
          .end = min(begin + splits.keys, place.position + 1)};
}

// Calls visit(item) for each item of this block. Every warp counts the items of 32 rows at a time.
template <typename Visit>
__device__ __forceinline__ void ForEachItem(const DecodeArguments& arguments, Visit visit) {
  const AttentionSpec& spec = arguments.layer.spec;
  int next = blockIdx.x;  // Counted from the first item of these rows.
  for (int first_row = 0; first_row < arguments.rows.count; first_row += 32) {
    TokenPlace place;
    if (first_row + Lane() < arguments.rows.count) place = arguments.places[first_row + Lane()];
    const int items = place.pages == nullptr
                          ? 0
                          : arguments.rule.At(spec, place.position).count * HeadTiles(spec);
    int end = items;
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0U, end, distance);
      if (Lane() >= distance) end += earlier;
    }
    const int total = __shfl_sync(~0U, end, 31);
    for (; next < total; next += gridDim.x) {
      const int lane = __popc(__ballot_sync(~0U, end <= next));
      visit(MakeItem(arguments, first_row + lane, next - __shfl_sync(~0U, end - items, lane)));
    }
    next -= total;
  }
}

// Asks the L2 cache for an item's first steps. Unlike a copy, this may run ahead of the kernel that
// writes the newest keys.
template <typename Element, int Dim>
__device__ void Prefetch(const Arguments& arguments, const Item& item) {
  constexpr int kSteps = 2;
  constexpr int kLineChannels = 128 / sizeof(Element);
  constexpr int kKeyLines = Dim / kLineChannels;
  const int channel = threadIdx.x % kKeyLines * kLineChannels;
  if (channel >= arguments.layer.spec.head_dim) return;
#pragma unroll
  for (int offset = 0; offset < kSteps * StepKeys(Dim); offset += kDecodeThreads / kKeyLines) {
    const int key =
        min(item.begin + offset + static_cast<int>(threadIdx.x) / kKeyLines, item.end - 1);
    for (const Half half : {Half::kKeys, Half::kValues}) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(
          arguments.Cached<Element>(item.place.pages, half, item.key_head, key) + channel));
    }
  }
}

template <typename Element, int Dim>
__device__ __forceinline__ void AttendItem(const DecodeArguments& arguments, const Item& item,
                                           DecodeShared<Element, Dim>& shared) {
  constexpr int kWarpKeys = DecodeShared<Element, Dim>::kWarpKeys;
  const AttentionSpec& spec = arguments.layer.spec;
  const int dim = spec.head_dim;
  const int warp = threadIdx.x / 32;
  auto& [keys, values] = shared.warps[warp].buffers;

  // Each commits even past the end, so that the waits below can count.
  const auto locate = [&](int key) {
    return arguments.Cached<Element>(item.place.pages, Half::kKeys, item.key_head,
                                     min(key, item.end - 1));
  };
  const auto copy = [&](auto& tile, const Element* from, int key) {
    if (key < item.end) tile.template Copy<32>(from, item.end - key, dim);
    CommitCopies();
  };
  const int values_offset = spec.key_heads * kPageTokens * dim;

  int key = item.begin + warp * kWarpKeys;
  const Element* first = locate(key);
  shared.queries.template Copy<kDecodeThreads>(
      arguments.Head<Element>(item.row, arguments.layer.query, item.first_head), item.heads, dim);
  copy(keys, first, key);
  copy(values, first + values_offset, key);
  WaitCopies<1>();
  __syncthreads();

  Softmax softmax(spec.scale);
  Accumulator<Dim> out;
  for (; key < item.end; key += StepKeys(Dim)) {
    const int next_key = key + StepKeys(Dim);
    const Element* next = locate(next_key);
    WaitCopies<1>();
    __syncwarp();
    Accumulator<kWarpKeys> scores = Score(shared.queries, keys);
    __syncwarp();
    copy(keys, next, next_key);

    Mask(scores, key, {item.place.position, item.place.position}, spec.window);
    softmax.Weigh(scores);
    softmax.Rescale(out);
    WaitCopies<1>();
    __syncwarp();
    AddValues(out, Round<Element>(scores), values);
    __syncwarp();
    copy(values, next + values_offset, next_key);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float2 totals = {softmax.Max(half), softmax.Sum(half)};
    if (LaneRow(half) >= item.heads) continue;
    float* part = shared.warps[warp].parts[LaneRow(half)];
#pragma unroll
    for (int i = 2 * half; i < out.kValues; i += 4) {
      *reinterpret_cast<float2*>(part + ColumnOf(i)) = {out.values[i], out.values[i + 1]};
    }
    if (Lane() % 4 == 0) *reinterpret_cast<float2*>(part + Dim) = totals;
  }
  __syncthreads();
  constexpr int kHeadThreads = Dim / Part::kChannels;
  const int channel = threadIdx.x % kHeadThreads * Part::kChannels;
  for (int head = threadIdx.x / kHeadThreads; head < item.heads && channel < dim;
       head += kDecodeThreads / kHeadThreads) {
    Part total;
    for (const auto& each : shared.warps) total.Merge(Part::Load(each.parts[head], Dim, channel));
    total.Store(arguments.PartAt(item.row, item.first_head + head, item.split), dim, channel);
  }
  __syncthreads();
}

template <typename Element, int Dim>
__global__ void __launch_bounds__(kDecodeThreads, kDecodeBlocksPerSm)
    AttendSplits(const __grid_constant__ DecodeArguments arguments) {
  extern __shared__ __align__(16) std::byte decode_memory[];
  bool waited = false;
  ForEachItem(arguments, [&](const Item& item) {
    if (!waited) {
      Prefetch<Element, Dim>(arguments, item);
      AwaitPredecessor();
      waited = true;
    }
    AttendItem(arguments, item, *reinterpret_cast<DecodeShared<Element, Dim>*>(decode_memory));
  });
  if (!waited) AwaitPredecessor();
}

// Parts merge in order within bundles, whose loads are all in flight at once, and then the bundles
// merge in order. So it changes no bit how many threads share the bundles.
constexpr int kBundleSplits = 9;
constexpr int kMergeThreads = 64;
constexpr int kMostMergeWays = 8;

__device__ __forceinline__ Part MergeBundle(const DecodeArguments& arguments, int row, int head,
                                            int channel, int first, int end) {
  Part parts[kBundleSplits];
#pragma unroll
  for (int i = 0; i < kBundleSplits; ++i) {
    if (first + i >= end) continue;
    parts[i] =
        Part::Load(arguments.PartAt(row, head, first + i), arguments.layer.spec.head_dim, channel);
  }
#pragma unroll
  for (int i = 1; i < kBundleSplits; ++i) parts[0].Merge(parts[i]);
  return parts[0];
}

// threadIdx.x picks four channels of a row's output, and threadIdx.y every blockDim.y-th bundle.
template <typename Element>
__global__ void __launch_bounds__(kMergeThreads* kMostMergeWays)
    MergeSplits(const __grid_constant__ DecodeArguments arguments) {
  extern __shared__ Part bundles[][kMergeThreads];
  const AttentionSpec& spec = arguments.layer.spec;
  const int row = blockIdx.x;
  const int column = (blockIdx.y * kMergeThreads + threadIdx.x) * Part::kChannels;
  const int head = min(column / spec.head_dim, spec.query_heads - 1);
  const int channel = column % spec.head_dim;
  const TokenPlace place = arguments.places[row];
  const int splits = arguments.rule.At(spec, place.position).count;
  AwaitPredecessor();
  if (place.pages == nullptr) return;

  const Output<Element> output(arguments, row, head, channel);
  Part total;
  for (int first = 0; first < splits; first += kBundleSplits * blockDim.y) {
    bundles[threadIdx.y][threadIdx.x] =
        MergeBundle(arguments, row, head, channel, first + threadIdx.y * kBundleSplits, splits);
    __syncthreads();
    if (threadIdx.y == 0) {
      for (int way = 0; way < blockDim.y; ++way) total.Merge(bundles[way][threadIdx.x]);
    }
    __syncthreads();
  }
  if (threadIdx.y == 0 && column < spec.query_heads * spec.head_dim) output.Write(total);
}

template <typename Element>
cudaError_t LaunchDecodeOf(const DecodeArguments& arguments, const Gpu& gpu, Queue queue) {
  const AttentionSpec& spec = arguments.layer.spec;
  const int most_splits = arguments.rule.most_splits;
  const int blocks = std::min(arguments.rows.count * HeadTiles(spec) * most_splits,
                              kDecodeBlocksPerSm * gpu.multiprocessors);
  const cudaError_t error = WithDim(arguments, [&]<int Dim> {
    return LaunchWithShared<DecodeShared<Element, Dim>>(AttendSplits<Element, Dim>, blocks,
                                                        kDecodeThreads, queue, arguments);
  });
  if (error != cudaSuccess) return error;

  // Threads share an output's bundles only if there are too few outputs to fill the GPU.
  const dim3 grid(arguments.rows.count,
                  CeilDiv(spec.query_heads * spec.head_dim, kMergeThreads * Part::kChannels));
  const int spare_ways = kMostMergeWays * gpu.multiprocessors / (grid.x * grid.y);
  const int ways =
      std::clamp(std::min(spare_ways, CeilDiv(most_splits, kBundleSplits)), 1, kMostMergeWays);
  return LaunchKernel(MergeSplits<Element>,
                      {.grid = grid,
                       .block = dim3(kMergeThreads, ways),
                       .shared_bytes = ways * kMergeThreads * sizeof(Part),
                       .stream = queue.stream,
                       .overlaps = queue.overlaps},
                      arguments);
}

}  // namespace

cudaError_t LaunchDecode(const DecodeArguments& arguments, const Gpu& gpu, Queue queue) {
  return arguments.rows.dtype == DType::kBf16 ? LaunchDecodeOf<__nv_bfloat16>(arguments, gpu, queue)
                                              : LaunchDecodeOf<__half>(arguments, gpu, queue);
}

}  // namespace rondo::cuda::attention
