// How decode cuts a token's context into splits, which different blocks attend to (split-KV). The
// cuts follow from the token's position, the layer and the GPU alone, so no batch changes a bit.
#pragma once

#include <algorithm>

#include "kernels/attention.h"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/mma/sizes.h"
#include "kernels/round_up.h"

namespace rondo::cuda::attention {

inline constexpr int kDecodeBlocksPerSm = 2;

// The 16-bit kernels are built for three sizes of head. Others are padded with zeros.
constexpr int PaddedDim(int head_dim) { return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256; }

// A decode block takes 32 KiB of keys and 32 KiB of values in a step.
constexpr int StepKeys(int padded_dim) { return 16384 / padded_dim; }
static_assert(kKeyAlignment % StepKeys(PaddedDim(kMinAttentionDim)) == 0);

constexpr int GroupSize(const AttentionSpec& spec) { return spec.query_heads / spec.key_heads; }

// A head tile is up to kMmaRows query heads that share a key head.
constexpr int HeadTiles(const AttentionSpec& spec) {
  return spec.key_heads * CeilDiv(GroupSize(spec), kMmaRows);
}

// How many tokens' queries a head tile has room for.
constexpr int TileTokens(const AttentionSpec& spec) {
  return std::max(kMmaRows / GroupSize(spec), 1);
}

constexpr int FirstVisibleKey(const AttentionSpec& spec, int position) {
  return spec.window == 0 ? 0 : std::max(0, position + 1 - spec.window);
}

// The parts of a context's splits merge in order within bundles of this many, and then the bundles
// merge in order.
inline constexpr int kBundleSplits = 9;

// Split i starts at key begin + i * keys, and the last ends with the token's own key.
struct Splits {
  int begin;
  int keys;
  int count;
};

// Three quarters of the multiprocessors nearly saturate the memory's bandwidth. So a short context
// is cut into at most `enough_splits`, which occupy that many, since each split adds to the merge.
// Once a split is kCheapSteps long its merge hardly counts, so longer contexts get more splits, up
// to `max_splits`, which occupy every multiprocessor.
struct SplitRule {
  static constexpr int kCheapSteps = 4;

  static constexpr SplitRule For(const AttentionSpec& spec, const Gpu& gpu) {
    const int most = std::max(1, gpu.multiprocessors / HeadTiles(spec));
    return {.enough_splits = CeilDiv(3 * most, 4), .max_splits = most};
  }

  constexpr Splits At(const AttentionSpec& spec, int position) const {
    const int step = StepKeys(PaddedDim(spec.head_dim));
    const int begin = FirstVisibleKey(spec, position) / step * step;
    const int steps = CeilDiv(position + 1 - begin, step);
    const int split_steps = std::max(std::min(CeilDiv(steps, enough_splits), int{kCheapSteps}),
                                     CeilDiv(steps, max_splits));
    return {.begin = begin, .keys = split_steps * step, .count = CeilDiv(steps, split_steps)};
  }

  int enough_splits;
  int max_splits;
};

}  // namespace rondo::cuda::attention
