// The arguments of this folder's kernels. A choice is one of a token's experts. In order, they run
//
//   Route      chooses each token's experts
//   Sort       orders those choices by expert, and cuts each expert's into tiles
//   up GEMM    hidden[position] = activation(up[expert] · in[its token])
//   down GEMM  results[position] = down[expert] · hidden[position]
//   Combine    out[token] = the weighted sum of its results
//
// A position is a choice's index in the sorted order. Atomics make it vary from run to run, but it
// changes no bit of the results.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/cuda/experts/launch.h"

namespace rondo::cuda::experts {

// `count` choices of one expert, at the positions from `first` on. A list of tiles is padded with
// empty ones, up to `most_tiles`.
struct alignas(16) Tile {
  int expert;
  int first;
  int count;
};

struct alignas(8) Choice {
  static constexpr int kNone = -1;

  int position;  // Or kNone, in a row of padding.
  float weight;
};

// Routing has faster kernels for up to this many routed experts.
inline constexpr int kMaxFastExperts = 256;

struct RouteArguments {
  constexpr bool IsPadding(int token) const {
    return places != nullptr && places[token].pages == nullptr;
  }

  Routing routing;
  const float* bias;
  Rows logits;
  const TokenPlace* places;
  Choice* choices;  // [tokens, routing.all_chosen()].
  int* experts;     // Of each choice, from Route to Sort.
  int* tokens;      // Of each position.
  Tile* tiles;
  int most_tiles;
  int tile_size;
  InputNorm input_norm;
  Rows in;  // The experts' input, which `input_norm` overwrites.
  // Weights that the batch will probably read first. Memory is idle until the sort has ended, so
  // Route prefetches them.
  std::span<const std::byte> likely_weights;
};
cudaError_t LaunchRouteAndSort(const RouteArguments& arguments, Queue queue);

enum class Epilogue { kSwiGlu, kReluSquared, kNone };

struct ProductArguments {
  ExpertPanels weights;
  Epilogue epilogue;
  // Null for ProjectHeads, where each head is an expert that takes all of `rows` in order.
  const Tile* tiles;
  int most_tiles;
  int tile_size;
  int rows;
  // The row of `in` for each position, or null if that is the position itself. With null, the
  // kernel may read `tiles` before it waits for the previous kernel, so an earlier one must have
  // written them.
  const int* tokens;
  const std::byte* in;
  int in_row_bytes;
  std::byte* out;  // Its rows have room for a multiple of four outputs.
  int out_row_bytes;
  // From one head's columns to the next's.
  int in_head_bytes = 0;
  int out_head_bytes = 0;
};

// The most tokens in a tile, for the portable kernel and for the two shapes of Hopper's.
inline constexpr int kPortableTile = 64;
inline constexpr int kNarrowTile = 16;
inline constexpr int kWideTile = 144;

cudaError_t LaunchPortableProduct(const ProductArguments& arguments, Queue queue);
template <DType Type>
cudaError_t LaunchHopperProduct(const ProductArguments& arguments, const Gpu& gpu, Queue queue);

// On Hopper in 16 bits, a batch of one token routes within its two products: see lone_token.cu.
bool SuitsLoneToken(const RouteArguments& route, const ProductArguments& up,
                    const ProductArguments& down);
cudaError_t LaunchLoneToken(const RouteArguments& route, const ProductArguments& up,
                            const ProductArguments& down, const Gpu& gpu, Queue queue);

struct CombineArguments {
  const Choice* choices;
  int chosen;
  const std::byte* results;
  int64_t result_row_bytes;
  Rows rows;
  Columns out;
  NormalizeArguments normalize;  // As in ExpertsBatch.
};
cudaError_t LaunchCombine(const CombineArguments& arguments, Queue queue);

}  // namespace rondo::cuda::experts
