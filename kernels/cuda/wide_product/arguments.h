// The boundary between the wide product's host code and its kernel.
#pragma once

#include <cuda.h>

#include "kernels/cuda/mma/sizes.h"
#include "kernels/cuda/tensor_map.h"
#include "kernels/cuda/wide_product/launch.h"

namespace rondo::cuda::wide {

inline constexpr int kPieceColumns = 32;  // The epilogue writes so many columns at a time.
inline constexpr int kBoxRowBytes = 2 * kBoxColumns;

inline constexpr int kMaxStages = 16;
inline constexpr int kBarrierBytes = 1024;  // The ring of stages follows the barriers.
inline constexpr int kSharedBytes = 217 * 1024;

// A stage holds this many TMA boxes of a tile's inputs and of its weights. A small tile has two,
// because one would take less time to multiply than the barriers take.
constexpr int BoxesOfStage(int tile_outputs) { return tile_outputs <= 64 ? 2 : 1; }

// The partial sums of a WideNorm that belong to one box of inputs. Their tensor map treats each
// float as two 16-bit elements.
inline constexpr int kBoxParts = kBoxColumns / WideNorm::kPartColumns;
inline constexpr int kElementsPerFloat = 2;

// What a warp needs to add one piece to the residual.
struct ResidualPiece {
  float4 quads[2][2][32];  // By the half of its rows, the half of its columns, and the lane.
  float4 norm_weights[kPieceColumns / 4];
};

struct Arguments {
  // The columns that a tile writes. If gated, half of its weight rows are gates.
  constexpr int TileColumns() const { return gated ? tiling.outputs / 2 : tiling.outputs; }
  // A tile's weights arrive in two TMA copies if they are gates and values, or if two blocks each
  // load half.
  constexpr int WeightCopies() const { return gated ? 2 : tiling.cluster_rows; }
  constexpr int ClusterSize() const { return tiling.cluster_rows * tiling.cluster_outputs; }
  constexpr bool HasInputNorm() const { return input_norm.squares != nullptr; }
  constexpr int ResidualBytes() const {
    return residual == nullptr ? 0 : tiling.rows / kMmaRows * sizeof(ResidualPiece);
  }

  CUtensorMap weight;
  CUtensorMap in;
  CUtensorMap squares;  // Of `input_norm`.
  Product product;      // Its out_columns are those that are written.
  bool gated;
  // If not null, the outputs are added to this, and only `output_norm` is written to the rows.
  float* residual;
  float addend_scale;
  WideNorm input_norm;
  WideNorm output_norm;
  WideTiling tiling;
  int stage_bytes;
  int stages;
  // A cluster tile is the one or two tiles of a cluster. So many cover the batch's rows, and so
  // many its columns.
  int cluster_tiles_down;
  int cluster_tiles_across;
  // The rasterisation: clusters go down a band of so many cluster tiles, and then across it.
  int band_height;
};

template <DType Type>
cudaError_t Launch(const Arguments& arguments, int clusters, Queue queue);

}  // namespace rondo::cuda::wide
