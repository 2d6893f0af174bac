// What LaunchAttention hands to each kernel.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/splits.h"

namespace rondo::cuda::attention {

// The two halves of a layer's part of a page.
enum class Half { kKeys, kValues };

struct Arguments {
  // A head's channels in a row, among the heads that start at `column`.
  template <typename Element>
  constexpr Element* Head(int row, int column, int head) const {
    return reinterpret_cast<Element*>(rows.data) + row * rows.stride + column +
           head * layer.spec.head_dim;
  }

  // Where a position's key or value lies, in bytes from the start of the pool.
  template <typename Element>
  constexpr int64_t PoolOffset(const Page* pages, Half half, int key_head, int position) const {
    const unsigned token = position;
    const int head = (half == Half::kValues ? layer.spec.key_heads : 0) + key_head;
    const int element =
        (head * kPageTokens + static_cast<int>(token % kPageTokens)) * layer.spec.head_dim;
    return static_cast<int64_t>(pages[token / kPageTokens]) + layer.page_offset +
           element * int64_t{sizeof(Element)};
  }

  template <typename Element>
  constexpr Element* Cached(const Page* pages, Half half, int key_head, int position) const {
    return reinterpret_cast<Element*>(pool + PoolOffset<Element>(pages, half, key_head, position));
  }

  AttentionLayer layer;
  Rows rows;
  std::byte* pool;
  const TokenPlace* places;
};

// Normalises and rotates queries and keys, and writes keys and values into their pages. After a
// prefill's last token it fills the rest of the page's values with zeros.
cudaError_t LaunchAppend(const Arguments& arguments, int decode_rows, Queue queue);

// Attends for every row of an fp32 batch.
cudaError_t LaunchFp32(const Arguments& arguments, Queue queue);

// A part is what one split gives for one query head: head_dim sums of weighted values, the greatest
// score, the sum of the weights, and padding.
constexpr int PartFloats(int head_dim) { return head_dim + 8; }

// Whether decode may merge a bundle of splits within a block (see Bundles). That takes more shared
// memory than some GPUs have.
constexpr bool CanBundle(const Gpu& gpu) { return gpu.compute_capability == 90; }

struct DecodeArguments : Arguments {
  static constexpr int kMaxRows = 512;

  constexpr float* PartAt(int row, int head, int split) const {
    const int part = (row * layer.spec.query_heads + head) * rule.max_splits + split;
    return parts + int64_t{part} * PartFloats(layer.spec.head_dim);
  }

  // Whether one block takes a whole bundle of a row's splits, and leaves a merged part in the place
  // of the first. Long splits gain little from that, and would leave too few work items to fill the
  // GPU.
  constexpr bool Bundles(const Splits& splits) const {
    return may_bundle && splits.keys <= 2 * StepKeys(PaddedDim(layer.spec.head_dim));
  }

  SplitRule rule;
  float* parts;
  bool may_bundle = false;
};

// The two launches that decode every row of a 16-bit batch: to parts, and from parts to outputs.
cudaError_t LaunchDecode(const DecodeArguments& arguments, const Gpu& gpu, Queue queue);
cudaError_t LaunchMerge(const DecodeArguments& arguments, const Gpu& gpu, Queue queue);

// A run's queries for one key head form a matrix. It has a row for each token and each query head
// of the GQA group, with a token's heads side by side. A block takes a tile of `tile_rows` of them.
struct PrefillArguments : Arguments {
  static constexpr int kMaxRuns = 64;

  const int32_t* lone_prefill_tokens;  // As in an AttentionBatch.
  int tile_rows;
  int tiles;  // The total of all runs, for one key head.
  std::array<int, kMaxRuns> tile_ends;
  std::array<PrefillRun, kMaxRuns> runs;
};

inline constexpr int kPortableTileRows = 64;
cudaError_t LaunchPortablePrefill(const PrefillArguments& arguments, Queue queue);

// A Hopper tile is a multiple of kWarpgroupRows, up to this many of them.
constexpr int HopperWarpgroups(int head_dim) { return head_dim == 64 ? 3 : 2; }

// For heads of 64, 128 or 256 channels.
template <DType Type>
cudaError_t LaunchHopperPrefill(const PrefillArguments& arguments, Queue queue);

// Describes the pool to TMA as a tensor [2^31, kPageTokens, head_dim]. A page can lie anywhere, so
// the first dimension has a stride of only kSwizzleBytes, and its entries overlap. It covers a pool
// of 256 GiB.
cudaError_t MapPool(const Arguments& arguments, CUtensorMap& map);

}  // namespace rondo::cuda::attention
