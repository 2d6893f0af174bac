// Chooses each token's experts (routing.cuh), and sorts the choices by expert.
//
// Work. A warp routes a token. The sort is a counting sort, in which each block counts the whole
// batch and then places its own share. So blocks never wait for each other, and no counter has to
// be cleared between launches. For a few tokens, one block both routes and sorts.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/experts/routing.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/prefetch.cuh"

namespace rondo::cuda::experts {
namespace {

constexpr int kRouteWarps = 4;
constexpr int kFewTokens = 8;
constexpr int kSortThreads = 1024;

// A kernel that routes has an extra block for each row of its InputNorm, at the end of the grid. If
// this block is one of those, it normalises its row and returns true.
__device__ __forceinline__ bool RunIfNormBlock(const RouteArguments& arguments) {
  const int token = gridDim.x - 1 - blockIdx.x;
  if (token >= arguments.input_norm.rows) return false;
  FinishNorm(arguments.input_norm, token, threadIdx.x, blockDim.x, arguments.in.At(token, 0));
  return true;
}

// By the whole grid. Neighbouring pieces go to different blocks, so that all of them take part.
__device__ __forceinline__ void Prefetch(std::span<const std::byte> weights) {
  constexpr unsigned kPieceBytes = 8192;
  for (unsigned piece = threadIdx.x * gridDim.x + blockIdx.x; piece < weights.size() / kPieceBytes;
       piece += blockDim.x * gridDim.x) {
    PrefetchRangeToL2(&weights[piece * kPieceBytes], kPieceBytes);
  }
}

template <int PerLane>
__global__ void __launch_bounds__(32 * kRouteWarps, PerLane > 8 ? 4 : 8)
    Route(const RouteArguments arguments) {
  Prefetch(arguments.likely_weights);
  AwaitPredecessor();
  if (RunIfNormBlock(arguments)) return;
  const int token = blockIdx.x * kRouteWarps + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int chosen = arguments.routing.all_chosen();
  if (token >= arguments.logits.count) return;
  const Routed routed = RouteToken<PerLane>(arguments, token);
  if (lane >= chosen) return;
  arguments.experts[token * chosen + lane] = routed.expert;
  arguments.choices[token * chosen + lane].weight = routed.weight;
}

// A block's shared memory for the sort. Call Clear, Count for every choice of the batch, MakeTiles,
// and then Place for the block's own choices.
template <int Threads>
class Sorter {
 public:
  static constexpr int kPerThread = CeilDiv(kMaxExperts + 1, Threads);

  // Of a thread's experts.
  struct Counts {
    int of[kPerThread];
  };

  __device__ void Clear() {
    for (int e = threadIdx.x; e < kPerThread * Threads; e += Threads) next_[e] = 0;
    __syncthreads();
  }

  __device__ void Count(int expert) {
    if (expert != Choice::kNone) atomicAdd(&next_[expert], 1);
  }

  __device__ Counts CountsSoFar() const {
    __syncthreads();
    Counts counts;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) counts.of[i] = next_[threadIdx.x * kPerThread + i];
    return counts;
  }

  // Turns counts into positions, and in the first block writes the tiles. `earlier` counts the
  // choices that the blocks before this one place.
  __device__ void MakeTiles(const RouteArguments& arguments, const Counts& earlier) {
    const int size = arguments.tile_size;
    const Counts counts = CountsSoFar();
    uint64_t sums[kPerThread];  // Tiles in the upper half, and choices in the lower.
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int count = counts.of[i];
      // Decode's small counts skip the slow division.
      const uint64_t tiles = count <= size ? min(count, 1) : CeilDiv(count, size);
      sums[i] = tiles << 32 | count;
    }
    uint64_t total = 0;
    Scan(scan_).ExclusiveSum(sums, sums, total);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int expert = threadIdx.x * kPerThread + i;
      const int first = static_cast<int>(sums[i] & 0xffffffff);
      Tile* tile = arguments.tiles + (sums[i] >> 32);
#pragma unroll 1
      for (int done = 0; blockIdx.x == 0 && done < counts.of[i]; done += size) {
        *tile++ = {expert, first + done, min(size, counts.of[i] - done)};
      }
      next_[expert] = first + earlier.of[i];
    }
    for (int i = static_cast<int>(total >> 32) + threadIdx.x;
         blockIdx.x == 0 && i < arguments.most_tiles; i += Threads) {
      arguments.tiles[i] = {};
    }
    __syncthreads();
  }

  // Returns the choice's position.
  __device__ int Place(const RouteArguments& arguments, int expert, int token) {
    if (expert == Choice::kNone) return expert;
    const int position = atomicAdd(&next_[expert], 1);
    arguments.tokens[position] = token;
    return position;
  }

 private:
  using Scan = cub::BlockScan<uint64_t, Threads, cub::BLOCK_SCAN_WARP_SCANS>;

  int next_[kPerThread * Threads];  // Each expert's count, and then its next position.
  typename Scan::TempStorage scan_;
};

// A thread places one choice.
__global__ void __launch_bounds__(kSortThreads) Sort(const RouteArguments arguments) {
  __shared__ Sorter<kSortThreads> sorter;
  sorter.Clear();
  AwaitPredecessor();
  const int chosen = arguments.routing.all_chosen();
  const int choices = arguments.logits.count * chosen;
  const auto expert_at = [&](int at, int end) {
    return at < end ? __ldcg(arguments.experts + at) : Choice::kNone;
  };
  const auto count = [&](int begin, int end) {
    constexpr int kInFlight = 8;
    for (int first = begin + threadIdx.x; first < end; first += kInFlight * kSortThreads) {
      int experts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) experts[i] = expert_at(first + i * kSortThreads, end);
#pragma unroll
      for (const int expert : experts) sorter.Count(expert);
    }
  };
  const int begin = blockIdx.x * kSortThreads;
  const int mine = begin + threadIdx.x;
  const int expert = expert_at(mine, choices);
  count(0, begin);
  const auto earlier = sorter.CountsSoFar();
  __syncthreads();
  sorter.Count(expert);
  count(begin + kSortThreads, choices);
  sorter.MakeTiles(arguments, earlier);
  const int position = sorter.Place(arguments, expert, mine / chosen);
  if (mine < choices) arguments.choices[mine].position = position;
}

template <int PerLane>
__global__ void __launch_bounds__(32 * kFewTokens) RouteAndSort(const RouteArguments arguments) {
  __shared__ Sorter<32 * kFewTokens> sorter;
  sorter.Clear();
  AwaitPredecessor();
  if (RunIfNormBlock(arguments)) return;
  const int token = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int chosen = arguments.routing.all_chosen();
  const bool present = token < arguments.logits.count;
  const Routed routed = present ? RouteToken<PerLane>(arguments, token) : Routed{};
  sorter.Count(routed.expert);
  sorter.MakeTiles(arguments, {});
  const int position = sorter.Place(arguments, routed.expert, token);
  if (present && lane < chosen)
    arguments.choices[token * chosen + lane] = {position, routed.weight};
}

template <int PerLane>
cudaError_t LaunchRouting(const RouteArguments& arguments, Queue queue) {
  const auto launch = [&](void (*kernel)(RouteArguments), int blocks, int threads) {
    return LaunchKernel(kernel,
                        {.grid = dim3(blocks),
                         .block = dim3(threads),
                         .stream = queue.stream,
                         .overlaps = queue.overlaps},
                        arguments);
  };
  const int tokens = arguments.logits.count;
  const int norms = arguments.input_norm.rows;
  if (tokens <= kFewTokens) return launch(RouteAndSort<PerLane>, 1 + norms, 32 * kFewTokens);
  const cudaError_t error =
      launch(Route<PerLane>, CeilDiv(tokens, kRouteWarps) + norms, 32 * kRouteWarps);
  if (error != cudaSuccess) return error;
  return launch(Sort, CeilDiv(tokens * arguments.routing.all_chosen(), kSortThreads), kSortThreads);
}

}  // namespace

cudaError_t LaunchRouteAndSort(const RouteArguments& arguments, Queue queue) {
  return arguments.routing.experts <= kMaxFastExperts
             ? LaunchRouting<kMaxFastExperts / 32>(arguments, queue)
             : LaunchRouting<kMaxExperts / 32>(arguments, queue);
}

}  // namespace rondo::cuda::experts
