// Chooses each token's experts, as kernels/routing.h defines it, and sorts the choices by expert.
//
// Work. A warp routes a token, with its experts dealt out to the lanes. The sort counts. Each of
// its blocks counts the whole batch and then places its own share, so blocks never wait for each
// other, and nothing is carried from one launch to the next. For a few tokens one block does it
// all.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/experts/arguments.h"
#include "kernels/cuda/experts/lanes.cuh"
#include "kernels/cuda/overlap.cuh"

namespace rondo::cuda::experts {
namespace {

constexpr int kRouteWarps = 4;
constexpr int kFewTokens = 8;
constexpr int kSortThreads = 1024;

// Keys compare as their values do. NaN is the least of them, and only this is lower.
constexpr uint32_t kExcluded = 0;

__device__ __forceinline__ uint32_t KeyOf(float value) {
  const uint32_t bits = __float_as_uint(fmaxf(value + 0.0F, -INFINITY));  // -0 is 0.
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

__device__ __forceinline__ float ValueOf(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key ^ 1U << 31 : ~key);
}

__device__ __forceinline__ float ExactSigmoid(float x) { return 1 / (1 + expf(-x)); }

// A token's experts. Lane l has experts l, l + 32 and so on, PerLane of them.
template <int PerLane>
class Candidates {
 public:
  struct Best {
    uint32_t key;
    int expert;
  };

  __device__ Candidates(const Routing& routing, const float* logits, const float* bias) {
    const bool sigmoid = routing.scoring == Scoring::kSigmoid;
    // All loads come first, so that they are in flight together.
    float biases[PerLane] = {};
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const int expert = min(ExpertAt(i), routing.experts - 1);
      keys_[i] = __float_as_uint(__ldcg(logits + expert));
      if (bias != nullptr) biases[i] = bias[expert];
    }
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const bool present = ExpertAt(i) < routing.experts;
      float value = __uint_as_float(keys_[i]);
      if (sigmoid) value = ExactSigmoid(value);
      keys_[i] = present ? KeyOf(value + biases[i]) : kExcluded;
    }
  }

  template <typename Competes>
  __device__ Best FindBest(Competes competes) const {
    Best mine = {kExcluded, kMaxExperts};
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      if (keys_[i] > mine.key && competes(ExpertAt(i))) mine = {keys_[i], ExpertAt(i)};
    }
    const uint32_t key = __reduce_max_sync(kAllLanes, mine.key);
    return {key, __reduce_min_sync(kAllLanes, mine.key == key ? mine.expert : kMaxExperts)};
  }

  template <typename Excludes>
  __device__ void Exclude(Excludes excludes) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) keys_[i] = excludes(ExpertAt(i)) ? kExcluded : keys_[i];
  }

  __device__ void ExcludeWeakGroups(const Routing& routing) {
    const int lane = threadIdx.x % 32;
    const int size = routing.experts / routing.groups;
    const auto in_group = [=](int group) {
      return [=](int expert) { return static_cast<unsigned>(expert - group * size) < size; };
    };
    uint32_t sum = kExcluded;  // Of the group with this lane's number.
    for (int group = 0; group < routing.groups; ++group) {
      const Best first = FindBest(in_group(group));
      const Best second = FindBest([&](int e) { return e != first.expert && in_group(group)(e); });
      if (lane == group) sum = KeyOf(ValueOf(first.key) + ValueOf(second.key));
    }
    for (int group = 0; group < routing.groups; ++group) {
      const uint32_t its = __shfl_sync(kAllLanes, sum, group);
      const unsigned ahead = __ballot_sync(kAllLanes, sum > its || (sum == its && lane < group));
      if (__popc(ahead) >= routing.chosen_groups) Exclude(in_group(group));
    }
  }

 private:
  static __device__ int ExpertAt(int i) { return i * 32 + threadIdx.x % 32; }

  uint32_t keys_[PerLane];
};

struct Routed {
  int expert = Choice::kNone;
  float weight = 0;
};

// By a warp. Lane j returns the token's choice j.
template <int PerLane>
__device__ Routed RouteToken(const RouteArguments& arguments, int token) {
  const Routing& routing = arguments.routing;
  const int lane = threadIdx.x % 32;
  const auto* logits =
      reinterpret_cast<const float*>(arguments.logits.data) + token * arguments.logits.stride;
  const bool padding = arguments.places != nullptr && arguments.places[token].pages == nullptr;
  const float gate = routing.shared == SharedExpert::kGated ? __ldcg(logits + routing.experts) : 0;
  Candidates<PerLane> candidates(routing, logits, arguments.bias);
  if (routing.groups > 1) candidates.ExcludeWeakGroups(routing);

  typename Candidates<PerLane>::Best mine = {kExcluded, routing.experts};
  for (int j = 0; j < routing.chosen; ++j) {
    const auto best = candidates.FindBest([](int /*expert*/) { return true; });
    candidates.Exclude([&](int expert) { return expert == best.expert; });
    if (lane == j) mine = best;
  }

  const bool routed = lane < routing.chosen;
  float score = 0;
  float divisor = 1;
  if (routing.scoring == Scoring::kSigmoid) {
    if (routed) score = ExactSigmoid(__ldcg(logits + mine.expert));
  } else {
    const float largest = __shfl_sync(kAllLanes, ValueOf(mine.key), 0);
    if (routed) score = expf(ValueOf(mine.key) - largest);
    if (!routing.normalizes) {
      float sum = 0;
      for (int e = lane; e < routing.experts; e += 32) sum += expf(__ldcg(logits + e) - largest);
      divisor = SumOfLanes(sum);
    }
  }
  if (routing.normalizes) divisor = SumOfLanes(score) + routing.epsilon;
  const float shared = routing.shared == SharedExpert::kGated ? ExactSigmoid(gate) : 1;
  if (padding || lane >= routing.all_chosen()) return {};
  return {mine.expert, routed ? score / divisor * routing.scale : shared};
}

template <int PerLane>
__global__ void __launch_bounds__(32 * kRouteWarps) Route(const RouteArguments arguments) {
  AwaitPredecessor();
  const int token = blockIdx.x * kRouteWarps + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int chosen = arguments.routing.all_chosen();
  if (token >= arguments.logits.count) return;
  const Routed routed = RouteToken<PerLane>(arguments, token);
  if (lane >= chosen) return;
  arguments.experts[token * chosen + lane] = routed.expert;
  arguments.choices[token * chosen + lane].weight = routed.weight;
}

// A block's shared memory for a sort. It must Count every choice, then Cut, then Place its own.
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

  // `earlier` are the choices that the blocks before this one place. The first block lists the
  // tiles.
  __device__ void Cut(const RouteArguments& arguments, const Counts& earlier) {
    const int size = arguments.tile_size;
    const Counts counts = CountsSoFar();
    uint64_t sums[kPerThread];  // Tiles in the upper half, and choices in the lower.
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int count = counts.of[i];
      const uint64_t tiles =
          count <= size ? min(count, 1) : CeilDiv(count, size);  // Seldom divides.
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
  sorter.Cut(arguments, earlier);
  const int position = sorter.Place(arguments, expert, mine / chosen);
  if (mine < choices) arguments.choices[mine].position = position;
}

template <int PerLane>
__global__ void __launch_bounds__(32 * kFewTokens) RouteAndSort(const RouteArguments arguments) {
  __shared__ Sorter<32 * kFewTokens> sorter;
  sorter.Clear();
  AwaitPredecessor();
  const int token = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int chosen = arguments.routing.all_chosen();
  const bool present = token < arguments.logits.count;
  const Routed routed = present ? RouteToken<PerLane>(arguments, token) : Routed{};
  sorter.Count(routed.expert);
  sorter.Cut(arguments, {});
  const int position = sorter.Place(arguments, routed.expert, token);
  if (present && lane < chosen)
    arguments.choices[token * chosen + lane] = {position, routed.weight};
}

template <int PerLane>
cudaError_t LaunchWithLanesOf(const RouteArguments& arguments, Queue queue) {
  const auto launch = [&](void (*kernel)(RouteArguments), int blocks, int threads) {
    return LaunchKernel(kernel,
                        {.grid = dim3(blocks),
                         .block = dim3(threads),
                         .stream = queue.stream,
                         .overlaps = queue.overlaps},
                        arguments);
  };
  const int tokens = arguments.logits.count;
  if (tokens <= kFewTokens) return launch(RouteAndSort<PerLane>, 1, 32 * kFewTokens);
  const cudaError_t error = launch(Route<PerLane>, CeilDiv(tokens, kRouteWarps), 32 * kRouteWarps);
  if (error != cudaSuccess) return error;
  return launch(Sort, CeilDiv(tokens * arguments.routing.all_chosen(), kSortThreads), kSortThreads);
}

}  // namespace

cudaError_t LaunchRouteAndSort(const RouteArguments& arguments, Queue queue) {
  constexpr int kUsual = 8;
  return arguments.routing.experts <= 32 * kUsual
             ? LaunchWithLanesOf<kUsual>(arguments, queue)
             : LaunchWithLanesOf<kMaxExperts / 32>(arguments, queue);
}

}  // namespace rondo::cuda::experts
