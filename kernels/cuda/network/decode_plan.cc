#include "kernels/cuda/network/decode_plan.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/cuda/mma/sizes.h"
#include "kernels/cuda/network/unsplit_product.h"
#include "kernels/cuda/tensor_map.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace decode_product {
namespace {

// The weights that a block keeps in flight. Both less and more are slower.
constexpr int kBytesInFlight = 96 << 10;
constexpr int kBoxAlignment = 8 * kBoxRowBytes;

// Split-K goes only as far as is needed to spread a weight with few outputs over the GPU. More
// splits shorten a block's work once its inputs have arrived, but a larger cluster waits longer for
// free multiprocessors. The first effect dominates for a small weight, and the second for a large
// one.
int ChooseSplits(int outputs, int inputs, const Gpu& gpu) {
  constexpr int kEnoughOutputs = 48;  // For each multiprocessor.
  const int64_t mebibytes = int64_t{2} * outputs * inputs >> 20;
  const int most = mebibytes <= 8 ? ProductTiling::kMaxSplits : mebibytes <= 32 ? 3 : 2;
  return std::min(
      {most, CeilDiv(kEnoughOutputs * gpu.multiprocessors, outputs), CeilDiv(inputs, kBoxColumns)});
}

// A cluster lies within one GPC, so clusters of more than two blocks leave some multiprocessors
// unused. An H100 with 132 does not have room for 40 clusters of three.
int MostClusters(int splits, const Gpu& gpu) {
  return std::max((splits <= 2 ? gpu.multiprocessors : gpu.multiprocessors * 4 / 5) / splits, 1);
}

int TeamSize(const ProductTiling& tiling, Epilogue epilogue) {
  const int strips = tiling.outputs / kStrip;
  if (epilogue == Epilogue::kGate) return strips / 2;
  return epilogue == Epilogue::kAddToResidual ? static_cast<int>(std::bit_ceil<unsigned>(strips))
                                              : strips;
}

// An epilogue of many rows takes all the threads that it can get. With few rows, the registers are
// better left to the next kernels, which PDL starts on the same multiprocessors.
int EpilogueThreads(int block_rows, int warpgroups) {
  const int wanted = block_rows <= 8 ? 128 : block_rows <= 32 ? 320 : 448;
  return std::min(wanted,
                  MostThreads(block_rows) - kProducerThreads - warpgroups * kWarpgroupThreads);
}

// Dequantising is a long chain of dependent instructions, whose latency only several warpgroups can
// hide. So a block with room for more warpgroups uses sliced-K, or takes a tile of twice the
// outputs and half the inputs. Like the rest of the tiling, this does not depend on the rows.
void PlanDequantization(Arguments& arguments) {
  constexpr int kMaxWarpgroups = ProductTiling::kMaxOutputs / kWarpgroupOutputs;
  ProductTiling& tiling = arguments.tiling;
  if (tiling.outputs <= kWarpgroupOutputs) {
    arguments.k_slices = kMaxWarpgroups;
  } else if (2 * tiling.outputs <= ProductTiling::kMaxOutputs && tiling.splits == 1 &&
             // The next GEMM relies on this epilogue's NormParts, which follow the usual tiling.
             arguments.fusion.epilogue != Epilogue::kAddToResidual) {
    tiling = {2 * tiling.outputs, CeilDiv(tiling.tiles, 2), 2};
  }
}

void PlanRing(Arguments& arguments) {
  const auto& [outputs, tiles, splits] = arguments.tiling;
  // The rest of a multiprocessor's shared memory is for the small kernels that PDL starts beside
  // this one.
  const int room = (arguments.block_rows > 32 ? 200 : 196) * 1024 - arguments.PartialSumsBytes();
  const QuantizedMatrix& quantized = arguments.quantized;
  const bool dense = quantized.data == nullptr;
  const int columns = dense ? kBoxColumns : QuantizedMatrix::kUnitColumns;
  const int weight_bytes = dense ? outputs * kBoxRowBytes
                                 : outputs / QuantizedMatrix::kUnitRows * quantized.unit_bytes();
  const int patch_bytes = arguments.patch.count > 0 ? kWarpgroupOutputs * columns * 2 : 0;
  const int stage_bytes = arguments.stage_bytes =
      RoundUp(std::max(weight_bytes, patch_bytes), kBoxAlignment) +
      arguments.block_rows * columns * 2;
  const int boxes = CeilDiv(CeilDiv(arguments.product.in_columns.count, columns), splits);
  // A pipelined warpgroup releases a stage only after its next has arrived, so each slice of K
  // needs two.
  const int least = !dense && arguments.block_rows > kMostPipelinedRows ? 1 : 2;
  const int k_slices = arguments.k_slices;
  arguments.stages =
      k_slices * std::clamp(std::min(room / stage_bytes / k_slices, CeilDiv(boxes, k_slices)),
                            least, kMaxStages / k_slices);
  // Quantised weights take longer to multiply, so more in flight would only delay the loads of the
  // previous kernels.
  const int bytes_in_flight = dense ? kBytesInFlight : kBytesInFlight / 2;
  arguments.stages_in_flight =
      std::min(std::max(CeilDiv(bytes_in_flight, weight_bytes), 2), arguments.stages);
  // The last warpgroup reads 64 rows of weights even if the tile has fewer. After the mainloop, the
  // same memory holds the sums.
  const int overrun =
      !dense ? 0 : (arguments.warpgroups * kWarpgroupOutputs - outputs) * kBoxRowBytes;
  arguments.ring_bytes = std::max<int>(arguments.stages * stage_bytes + overrun,
                                       arguments.block_rows * SumsPitch(outputs) * sizeof(float));
}

// The next kernels gain from an early start only if this one leaves them room on every
// multiprocessor. Otherwise they would crowd onto the few idle ones, and run slowly there.
bool AdmitsEarly(const ProductTiling& tiling, int inputs, const Gpu& gpu) {
  constexpr int64_t kSmallShareBytes = 128 << 10;
  return tiling.tiles * tiling.splits <= gpu.multiprocessors &&
         int64_t{2} * tiling.outputs * inputs / tiling.splits <= kSmallShareBytes;
}

int BlockRowsFor(int rows) {
  return *std::lower_bound(std::begin(kBlockRows), std::end(kBlockRows) - 1, rows);
}

void ChooseTiles(Arguments& arguments, const Gpu& gpu) {
  const Product& product = arguments.product;
  arguments.tiling = ProductTiling::For(product.out_columns.count, product.in_columns.count,
                                        arguments.fusion.epilogue, gpu);
  if (arguments.quantized.data != nullptr) PlanDequantization(arguments);
  // A GEMM with few tiles can use the idle multiprocessors by giving each block fewer rows, which
  // changes no bit. Only an MoE router does so, since nothing else has kStore with fp32 outputs.
  const int spare = MostClusters(arguments.tiling.splits, gpu) / arguments.tiling.tiles;
  const bool spreads = arguments.fusion.epilogue == Epilogue::kStore &&
                       product.out.dtype == DType::kFp32 && spare > 1;
  arguments.block_rows = BlockRowsFor(CeilDiv(product.in.count, spreads ? spare : 1));
}

// Without split-K the tiling changes no bit, so it may depend on the batch. This picks the one with
// the least estimated time: the number of waves, times a fixed cost plus a tile's MMAs. Below
// kMinRows, dequantising takes longer than the MMAs.
void ChooseUnsplitTiles(Arguments& arguments, const Gpu& gpu) {
  constexpr int kMinRows = 48;
  constexpr int kFixedCost = 96 * kWarpgroupOutputs;
  const int rows = arguments.product.in.count;
  int least = std::numeric_limits<int>::max();
  for (int outputs = kWarpgroupOutputs; outputs <= ProductTiling::kMaxOutputs;
       outputs += kWarpgroupOutputs) {
    for (const int block_rows : kBlockRows) {
      const int tiles = CeilDiv(arguments.product.out_columns.count, outputs);
      const int time = CeilDiv(tiles * CeilDiv(rows, block_rows), gpu.multiprocessors) *
                       (kFixedCost + outputs * std::max(block_rows, kMinRows));
      if (time >= least) continue;
      least = time;
      arguments.tiling = {outputs, tiles, 1};
      arguments.block_rows = block_rows;
    }
  }
}

// Fills in the rest of the arguments once the tiling is chosen, except for the weight's tensor map.
cudaError_t Plan(Arguments& arguments, const Gpu& gpu) {
  const Product& product = arguments.product;
  const Epilogue epilogue = arguments.fusion.epilogue;
  const int inputs = product.in_columns.count;
  const ProductTiling& tiling = arguments.tiling;
  arguments.warpgroups = arguments.k_slices * CeilDiv(tiling.outputs, kWarpgroupOutputs);
  arguments.epilogue_threads = EpilogueThreads(arguments.block_rows, arguments.warpgroups);
  arguments.team_size = TeamSize(tiling, epilogue);
  arguments.admits_early = AdmitsEarly(tiling, inputs, gpu);
  PlanRing(arguments);
  return MapMatrix({.data = product.in.At(0, product.in_columns.first),
                    .rows = product.in.count,
                    .columns = inputs,
                    .row_bytes = product.in.stride * SizeOf(product.in.dtype),
                    .box_rows = arguments.block_rows},
                   arguments.in);
}

using TileChooser = void (*)(Arguments&, const Gpu&);

cudaError_t LaunchWith(TileChooser choose_tiles, const Product& product,
                       const ProductFusion& fusion, const Gpu& gpu, Queue queue) {
  Arguments arguments = {.product = product, .fusion = fusion};
  choose_tiles(arguments, gpu);
  cudaError_t error = Plan(arguments, gpu);
  if (error != cudaSuccess) return error;
  const int inputs = product.in_columns.count;
  error = MapMatrix(
      {.data = product.weight,
       .rows = product.out_columns.count,
       .columns = inputs,
       .row_bytes = inputs * SizeOf(product.in.dtype),
       .box_rows = arguments.tiling.outputs / (fusion.epilogue == Epilogue::kGate ? 2 : 1),
       .promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B},
      arguments.weight);
  return error == cudaSuccess ? Launch(arguments, queue) : error;
}

cudaError_t LaunchWith(TileChooser choose_tiles, const QuantizedWeight& weight,
                       const Product& product, const ProductFusion& fusion, const Gpu& gpu,
                       Queue queue) {
  const MatrixPatch& patch = weight.patch;
  Arguments arguments = {.quantized = weight.codes,
                         .patch = {patch.first_row, patch.rows},
                         .product = product,
                         .fusion = fusion};
  choose_tiles(arguments, gpu);
  cudaError_t error = Plan(arguments, gpu);
  if (error == cudaSuccess && patch.rows > 0) {
    error = MapMatrix({.data = patch.data,
                       .rows = patch.rows,
                       .columns = weight.codes.columns,
                       .row_bytes = weight.codes.columns * SizeOf(product.in.dtype),
                       .box_rows = kWarpgroupOutputs},
                      arguments.weight);
  }
  return error == cudaSuccess ? LaunchQuantized(arguments, queue) : error;
}

}  // namespace
}  // namespace decode_product

// One wave of blocks if the weight allows it, because every multiprocessor then loads until the
// end.
ProductTiling ProductTiling::For(int outputs, int inputs, Epilogue epilogue, const Gpu& gpu) {
  using decode_product::kWarpgroupOutputs;
  const bool summarizes = epilogue == Epilogue::kSummarize;
  const int splits = summarizes ? 1 : decode_product::ChooseSplits(outputs, inputs, gpu);
  // Eight rows are the unit of the swizzle, and a gated tile has two halves.
  const int unit = summarizes ? LogitSummary::kLogits : epilogue == Epilogue::kGate ? 16 : 8;
  const int share = RoundUp(CeilDiv(outputs, decode_product::MostClusters(splits, gpu)), unit);
  const int tile_outputs = std::clamp(share, kWarpgroupOutputs, kMaxOutputs);
  return {tile_outputs, CeilDiv(outputs, tile_outputs), splits};
}

// Each warp of a row's team writes one part.
int ProductTiling::NormParts() const {
  return tiles * CeilDiv(outputs / decode_product::kStrip, 32);
}

cudaError_t LaunchDecodeProduct(const Product& product, const ProductFusion& fusion, const Gpu& gpu,
                                Queue queue) {
  return decode_product::LaunchWith(decode_product::ChooseTiles, product, fusion, gpu, queue);
}

cudaError_t LaunchUnsplitProduct(const Product& product, const Gpu& gpu, Queue queue) {
  return decode_product::LaunchWith(decode_product::ChooseUnsplitTiles, product, {}, gpu, queue);
}

cudaError_t LaunchQuantizedProduct(const QuantizedWeight& weight, const Product& product,
                                   const ProductFusion& fusion, const Gpu& gpu, Queue queue) {
  return decode_product::LaunchWith(decode_product::ChooseTiles, weight, product, fusion, gpu,
                                    queue);
}

cudaError_t LaunchUnsplitProduct(const QuantizedWeight& weight, const Product& product,
                                 const ProductFusion& fusion, const Gpu& gpu, Queue queue) {
  return decode_product::LaunchWith(decode_product::ChooseUnsplitTiles, weight, product, fusion,
                                    gpu, queue);
}

}  // namespace rondo::cuda
