// What the host works out for a launch of decode_product.cuh.
#pragma once

#include <cuda.h>

#include "kernels/cuda/network/product.h"
#include "kernels/cuda/network/quantized_product.h"

namespace rondo::cuda::decode_product {

inline constexpr int kWarpgroupOutputs = 64;
inline constexpr int kMaxStages = 32;
inline constexpr int kStrip = 4;  // Outputs of a row that a thread finishes together.
inline constexpr int kMaxSharedBytes = 227 * 1024;

// The widths of wgmma in use.
inline constexpr int kBlockRows[] = {8, 32, 64, 128};

// With more rows, the sums leave a quantised product the registers for only one wgmma's weights.
inline constexpr int kMostPipelinedRows = 64;

inline constexpr int kLoadingThreads = 64;

// More than 20 warps would leave too few registers for 128 rows.
constexpr int MostThreads(int block_rows) { return block_rows == kBlockRows[0] ? 576 : 640; }

// Of shared memory, after the ring.
constexpr int ControlBytes(int block_rows) { return block_rows > 32 ? 6144 : 3072; }

// Of a row of a block's sums in shared memory. The padding spreads rows over the banks.
constexpr int SumsPitch(int tile_outputs) { return tile_outputs + 4; }

struct Arguments {
  CUtensorMap weight;
  CUtensorMap in;
  QuantizedMatrix quantized;  // In place of `weight`, if it has data.
  // Its outputs whose weights are in `weight` after all. Each kWarpgroupOutputs of them are one
  // more tile, after those of the tiling.
  Columns patch = {};
  Product product;
  ProductFusion fusion;
  ProductTiling tiling;
  int block_rows;
  int warpgroups;
  int finishing_threads;
  int shifts = 1;  // With more, each warpgroup has the whole tile, and they take stages in turn.
  int team;        // Finishing threads that share a row.
  int stage_bytes;
  int stages;
  int stages_in_flight;
  int ring_bytes;
  bool admits_early;  // Lets the kernel behind start before the one ahead has ended.
};

cudaError_t Launch(const Arguments& arguments, Queue queue);
cudaError_t LaunchQuantized(const Arguments& arguments, Queue queue);

}  // namespace rondo::cuda::decode_product
