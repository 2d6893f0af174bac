// Sampling from one row of logits by one block, without sorting.
//
// Filters. A token's key orders it by logit (logit_summary.cuh). So min_p, top_k and top_p each
// keep the tokens whose keys are at least some threshold, called a floor here. A radix select finds
// it.
//
// Work. The row is cut into at most one part for each thread, and the thread holds that part's
// largest key. A pass over the row skips the parts that lie wholly below the floor: with top_k =
// 20, it reads only 20.
//
// Precision. Unnormalised probabilities (weights) are integers, in units of 2^-40 of the largest.
// Their sums are exact, so no order of threads or atomics can change a draw.
#pragma once

#include <cfloat>
#include <cstdint>

#include "kernels/cuda/network/logit_summary.cuh"
#include "kernels/round_up.h"

namespace rondo::cuda {

// So that one warp can reduce the results of all warps.
inline constexpr int kRowThreads = 32 * 32;
inline constexpr unsigned kWholeWarp = ~0U;

// Each of these gives every thread of the warp, or of the block, the same result.
template <typename T, typename Combine>
__device__ T ReduceWarp(T value, Combine combine) {
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, lanes));
  }
  return value;
}

template <typename T, typename Combine>
__device__ T ReduceBlock(T value, Combine combine) {
  __shared__ T of_warp[32];
  value = ReduceWarp(value, combine);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return ReduceWarp(of_warp[threadIdx.x % 32], combine);
}

// The sum over the lanes of a warp, up to and including this one.
__device__ inline uint64_t InclusiveScan(uint64_t value) {
  for (unsigned lanes = 1; lanes < 32; lanes *= 2) {
    const uint64_t earlier = __shfl_up_sync(kWholeWarp, value, lanes);
    if (threadIdx.x % 32 >= lanes) value += earlier;
  }
  return value;
}

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// A row, cut into at most kRowThreads parts of `size` logits. A whole warp reads each part.
struct Parts {
  static constexpr int kWarpLogits = 32 * 4;

  __device__ Parts(const float* row, int vocabulary)
      : row(row),
        vocabulary(vocabulary),
        size(CeilDiv(vocabulary, kRowThreads * kWarpLogits) * kWarpLogits) {}

  // The part whose largest key a thread of a row's block holds. Likely tokens have low ids, so
  // neighbouring parts go to different warps.
  __device__ static int OfLane(int lane) { return lane * 32 + threadIdx.x / 32; }
  __device__ static int Mine() { return OfLane(threadIdx.x % 32); }

  // Calls visit(id, logit) for the lane's share of a part.
  template <typename Visit>
  __device__ void ForEach(int part, Visit visit) const {
    const int end = min((part + 1) * size, vocabulary);
#pragma unroll 2
    for (int id = part * size + threadIdx.x % 32 * 4; id < end; id += kWarpLogits) {
      const Quad logits = LoadQuad(row + id);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (id + i < end) visit(id + i, logits[i]);
      }
    }
  }

  // A part's largest key, from the row's summaries. 0 for a part past the end.
  __device__ Key BestOf(int part, const LogitSummary* summaries) const {
    static_assert(kWarpLogits % LogitSummary::kLogits == 0);
    const int end = LogitSummary::CountFor(min((part + 1) * size, vocabulary));
    Key best = 0;
#pragma unroll 4
    for (int i = part * size / LogitSummary::kLogits; i < end; ++i) {
      best = Larger()(best, summaries[i].best);
    }
    return best;
  }

  const float* row;
  int vocabulary;
  int size;
};

// A token's probability at a temperature, unnormalised.
struct Weight {
  // A weight rounds down to 0 once (largest - logit) / temperature reaches this.
  static constexpr float kUnderflow = 28;

  __device__ uint64_t operator()(Key key) const {
    return __float2ull_rz(__expf((LogitOf(key) - largest) * inverse_temperature) * 0x1p40F);
  }

  float largest;
  float inverse_temperature;
};

// Every thread of the block calls each method, and gets the same result.
class LogitRow {
 public:
  // `part_best` is the largest key of Parts::Mine().
  __device__ LogitRow(const Parts& parts, Key part_best)
      : parts_(parts), part_best_(part_best), best_(ReduceBlock(part_best, Larger())) {}

  __device__ Key best() const { return best_; }

  // Calls visit(key) once, in some thread, for each token from `floor` up.
  template <typename Visit>
  __device__ void ForEachToken(Key floor, Visit visit) const {
    ForEachPart(floor, [&](int part) { ForEachOfPart(part, floor, visit); });
  }

  // Raises the floor until it keeps `count` tokens, and with `ties` any that equal the last.
  __device__ Key TopKFloor(Key floor, int count, bool ties) const {
    const Key compared = ties ? ~kIdBits : ~Key{0};
    const auto one = [](Key /*key*/) { return uint64_t{1}; };
    const auto wanted = [&](uint64_t /*total*/) { return static_cast<uint64_t>(count); };
    const auto rounded_up = [&](Key key) { return (key + ~compared) & compared; };
    // The first select is over the parts' best tokens alone. The best `count` parts hold at least
    // that many tokens between them, so the second needs to read no other part.
    floor = rounded_up(RadixSelect(floor, one, wanted,
                                   [&](Key /*low*/, auto visit) { visit(part_best_ & compared); }));
    return rounded_up(RadixSelect(floor, one, wanted, [&](Key low, auto visit) {
      ForEachToken(low, [&](Key key) { visit(key & compared); });
    }));
  }

  // Raises the floor until it keeps the fewest tokens that hold `share` of the weight above it.
  __device__ Key TopPFloor(Key floor, float share, Weight weight) const {
    const auto wanted = [&](uint64_t total) {
      return static_cast<uint64_t>(ceil(static_cast<double>(total) * share));
    };
    return RadixSelect(floor, weight, wanted,
                       [&](Key low, auto visit) { ForEachToken(low, visit); });
  }

  // The first id at which the running sum of the kept weights exceeds `uniform` times their total.
  __device__ int Draw(Key floor, float uniform, Weight weight) const {
    __shared__ uint64_t of_part[kRowThreads];
    of_part[Parts::Mine()] = 0;
    __syncwarp();
    ForEachPart(floor, [&](int part) {
      uint64_t sum = 0;
      ForEachOfPart(part, floor, [&](Key key) { sum += weight(key); });
      sum = ReduceWarp(sum, Sum());
      if (threadIdx.x % 32 == 0) of_part[part] = sum;
    });
    __syncthreads();
    Crossing found = FindCrossing(of_part[threadIdx.x], [&](uint64_t total) {
      return static_cast<uint64_t>(static_cast<double>(total) * uniform) + 1;
    });
    for (int first = found.thread * parts_.size;; first += kRowThreads) {
      const int id = first + static_cast<int>(threadIdx.x);
      const Key key = id < parts_.vocabulary ? KeyOf(parts_.row[id], id) : 0;
      found = FindCrossing(key >= floor ? weight(key) : 0,
                           [&](uint64_t /*total*/) { return found.remaining; });
      if (found.thread != Crossing::kNone) return first + found.thread;
    }
  }

 private:
  // Where a running sum over the threads reaches a wanted amount.
  struct Crossing {
    static constexpr int kNone = -1;

    int thread;
    uint64_t remaining;  // What is still wanted before that thread, or with kNone, after all.
  };

  // A bin of a histogram. Its sum is in two halves, since a 64-bit atomicAdd on shared memory
  // compiles to a loop.
  struct Bin {
    __device__ void Add(uint64_t amount) {
      const auto low_half = static_cast<uint32_t>(amount);
      const bool carry = atomicAdd(&low, low_half) > ~low_half;
      const uint32_t high_half = static_cast<uint32_t>(amount >> 32) + (carry ? 1 : 0);
      if (high_half != 0) atomicAdd(&high, high_half);
      atomicAdd(&keys, 1);
    }
    __device__ uint64_t sum() const { return uint64_t{high} << 32 | low; }

    uint32_t low;
    uint32_t high;
    uint32_t keys;
  };

  struct Shared {
    uint64_t of_warp[32];
    Bin bins[kRowThreads];
    Crossing crossing;
  };

  __device__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  template <typename Visit>
  __device__ void ForEachPart(Key floor, Visit visit) const {
    for (unsigned lanes = __ballot_sync(kWholeWarp, part_best_ >= floor); lanes != 0;
         lanes &= lanes - 1) {
      visit(Parts::OfLane(__ffs(static_cast<int>(lanes)) - 1));
    }
  }

  template <typename Visit>
  __device__ void ForEachOfPart(int part, Key floor, Visit visit) const {
    parts_.ForEach(part, [&](int id, float logit) {
      if (const Key key = KeyOf(logit, id); key >= floor) visit(key);
    });
  }

  // The first thread at which the running sum of the amounts reaches wanted(total), at least 1.
  template <typename Wanted>
  __device__ static Crossing FindCrossing(uint64_t amount, Wanted wanted) {
    const uint64_t in_warp = InclusiveScan(amount);
    if (threadIdx.x % 32 == 31) shared().of_warp[threadIdx.x / 32] = in_warp;
    __syncthreads();
    const uint64_t of_warp = shared().of_warp[threadIdx.x % 32];
    const uint64_t of_warps = InclusiveScan(of_warp);
    const uint64_t total = __shfl_sync(kWholeWarp, of_warps, 31);
    const uint64_t before =
        __shfl_sync(kWholeWarp, of_warps - of_warp, threadIdx.x / 32) + in_warp - amount;
    const uint64_t target = wanted(total);
    if (before < target && target <= before + amount) {
      shared().crossing = {static_cast<int>(threadIdx.x), target - before};
    }
    __syncthreads();
    return total < target ? Crossing{Crossing::kNone, target - total} : shared().crossing;
  }

  // A floor, from `low` up, that keeps the fewest keys whose measures add up to wanted(total), or
  // `low` if all fall short. for_each(low, visit) gives at least the keys from `low` up. Each round
  // narrows the range to one bin of a histogram, until that bin has only one key.
  template <typename Measure, typename Wanted, typename ForEach>
  __device__ Key RadixSelect(Key low, Measure measure, Wanted wanted, ForEach for_each) const {
    constexpr int kBinBits = 10;
    static_assert(kRowThreads == 1 << kBinBits);
    Bin* const bins = shared().bins;
    uint64_t remaining = 0;
    for (Key high = best_;;) {
      const int shift = max(64 - __clzll(static_cast<int64_t>(high - low)) - kBinBits, 0);
      __syncthreads();
      bins[threadIdx.x] = {};
      __syncthreads();
      for_each(low, [&](Key key) {
        if (key >= low && key <= high) bins[(key - low) >> shift].Add(measure(key));
      });
      __syncthreads();
      const Crossing found =
          FindCrossing(bins[kRowThreads - 1 - threadIdx.x].sum(),
                       [&](uint64_t total) { return remaining > 0 ? remaining : wanted(total); });
      if (found.thread == Crossing::kNone) return low;
      const int bin = kRowThreads - 1 - found.thread;
      low += static_cast<Key>(bin) << shift;
      if (shift == 0 || bins[bin].keys == 1) return low;
      high = low + (Key{1} << shift) - 1;
      remaining = found.remaining;
    }
  }

  Parts parts_;
  Key part_best_;
  Key best_;
};

}  // namespace rondo::cuda
