// The boundary between the wide product's host code and its kernel.
#pragma once

#include <cuda.h>

#include "kernels/cuda/mma/sizes.h"
#include "kernels/cuda/tensor_map.h"
#include "kernels/cuda/wide_product/launch.h"

namespace rondo::cuda::wide {

inline constexpr int kPieceColumns = 32;  // Results leave in pieces of this width.
inline constexpr int kBoxRowBytes = 2 * kBoxColumns;

inline constexpr int kMaxStages = 16;
inline constexpr int kBarrierBytes = 1024;  // The ring of stages follows the barriers.
inline constexpr int kSharedBytes = 217 * 1024;

// A stage holds this many boxes of a tile's inputs and of its weights. A small tile takes less time
// to multiply than a stage takes to change hands.
constexpr int BoxesOfStage(int tile_outputs) { return tile_outputs <= 64 ? 2 : 1; }

// The parts of a WideNorm that one box of inputs has. They are mapped as 16-bit elements.
inline constexpr int kBoxParts = kBoxColumns / WideNorm::kPartColumns;
inline constexpr int kHalvesOfFloat = 2;

// What a warp needs to add one piece to the residual.
struct ResidualPiece {
  float4 quads[2][2][32];  // By the half of its rows, the half of its columns, and the lane.
  float4 norm_weights[kPieceColumns / 4];
};

struct Arguments {
  // The results of a tile. If gated, half of its weights are gates.
  constexpr int TileColumns() const { return gated ? tiling.outputs / 2 : tiling.outputs; }
  // A tile's weights arrive in two copies if they come from two places, or from two blocks.
  constexpr int WeightCopies() const { return gated ? 2 : tiling.cluster_rows; }
  constexpr int ClusterSize() const { return tiling.cluster_rows * tiling.cluster_outputs; }
  constexpr bool HasInputNorm() const { return input_norm.squares != nullptr; }
  constexpr int ResidualBytes() const {
    return residual == nullptr ? 0 : tiling.rows / kMmaRows * sizeof(ResidualPiece);
  }

  CUtensorMap weight;
  CUtensorMap in;
  CUtensorMap squares;  // Of `input_norm`.
  Product product;      // Its out_columns are those of the results.
  bool gated;
  float* residual;  // If not null, the outputs are added to this, and the results are its norm.
  float addend_scale;
  WideNorm input_norm;
  WideNorm output_norm;
  WideTiling tiling;
  int stage_bytes;
  int stages;
  // A patch is the tiles of one cluster. So many cover the batch's rows, and so many the results.
  int patch_rows;
  int patch_columns;
  int band_patches;  // Patches go down a band of this height, and then across it.
};

template <DType Type>
cudaError_t Launch(const Arguments& arguments, int clusters, Queue queue);

}  // namespace rondo::cuda::wide
