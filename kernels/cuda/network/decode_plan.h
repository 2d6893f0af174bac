// The launch parameters of the decode GEMM (decode_product.cuh), as the host plans them.
#pragma once

#include <cuda.h>

#include "kernels/cuda/network/product.h"
#include "kernels/cuda/network/quantized_product.h"
#include "kernels/cuda/tensor_map.h"

namespace rondo::cuda::decode_product {

inline constexpr int kWarpgroupOutputs = 64;
inline constexpr int kBoxRowBytes = 2 * kBoxColumns;  // One row of a TMA box of 16-bit elements.
inline constexpr int kMaxStages = 32;
inline constexpr int kStrip = 4;  // Neighbouring outputs of a row that one epilogue thread takes.
inline constexpr int kMaxSharedBytes = 227 * 1024;

// The numbers of rows that a block can have. Each is an N of wgmma, and has its own instantiation.
inline constexpr int kBlockRows[] = {8, 32, 64, 128};

// With more rows than this, the accumulators leave the quantised mainloop only enough registers for
// the weights of one wgmma, so it cannot dequantise ahead.
inline constexpr int kMostPipelinedRows = 64;

inline constexpr int kProducerThreads = 64;

// More than 20 warps would leave too few registers for 128 rows.
constexpr int MostThreads(int block_rows) { return block_rows == kBlockRows[0] ? 576 : 640; }

// The shared memory that follows the ring: see Control.
constexpr int ControlBytes(int block_rows) { return block_rows > 32 ? 6144 : 3072; }

// The floats from one row of a block's sums to the next, in shared memory. The padding avoids bank
// conflicts.
constexpr int SumsPitch(int tile_outputs) { return tile_outputs + 4; }

// A block's shared memory has the ring, the control block, and then any partial sums.
struct Arguments {
  // Of Epilogue::kConvolve, as [row, output].
  constexpr int PartialSumsBytes() const {
    if (fusion.epilogue != Epilogue::kConvolve) return 0;
    return product.in.count * tiling.outputs * static_cast<int>(sizeof(float));
  }

  CUtensorMap weight;
  CUtensorMap in;
  QuantizedMatrix quantized;  // In place of `weight`, if it has data.
  // The outputs of a MatrixPatch, whose 16-bit weights are in `weight`. Each kWarpgroupOutputs of
  // them are an extra tile, after those of `tiling`.
  Columns patch = {};
  Product product;
  ProductFusion fusion;
  ProductTiling tiling;
  int block_rows;
  int warpgroups;  // Of consumers.
  int epilogue_threads;
  // Sliced-K, for narrow quantised tiles. With more than one slice, each warpgroup has the whole
  // tile, warpgroup i takes the stages i, i + k_slices and so on, and their sums are added at the
  // end.
  int k_slices = 1;
  int team_size;  // Epilogue threads that share a row of the tile.
  int stage_bytes;
  int stages;
  int stages_in_flight;  // The most whose weights may be loading at once.
  int ring_bytes;
  bool admits_early;  // Lets the next kernel start even before the previous one has ended.
};

cudaError_t Launch(const Arguments& arguments, Queue queue);
cudaError_t LaunchQuantized(const Arguments& arguments, Queue queue);

}  // namespace rondo::cuda::decode_product
