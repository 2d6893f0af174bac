#include "kernels/cuda/wide_product/launch.h"

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/wide_product/arguments.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace wide {
namespace {

// The rows of a band's inputs stay in the L2 cache while the weights stream past them.
constexpr int kBandRows = 2048;

constexpr int kStageAlignment = 8 * kBoxRowBytes;  // The swizzle's period.

// Fills in everything but the tensor maps.
Arguments PlanArguments(Product product, const WideFusion& fusion, const WideTiling& tiling) {
  const bool gated = fusion.epilogue == Epilogue::kGate;
  if (gated) {
    product.out_columns.count /= 2;
    product.out_columns.first += product.out_columns.count;
  }
  if (fusion.epilogue == Epilogue::kAddToResidual)
    product.out_columns.first = fusion.output_norm.out;
  Arguments arguments = {
      .product = product,
      .gated = gated,
      .residual = fusion.epilogue == Epilogue::kAddToResidual ? fusion.residual : nullptr,
      .addend_scale = fusion.addend_scale,
      .input_norm = fusion.input_norm,
      .output_norm = fusion.output_norm,
      .tiling = tiling,
      .cluster_tiles_down = CeilDiv(product.in.count, tiling.rows * tiling.cluster_rows),
      .band_height = kBandRows / (tiling.rows * tiling.cluster_rows)};
  const int squares_bytes = arguments.HasInputNorm() ? kBoxParts * tiling.rows * sizeof(float) : 0;
  const int box_bytes = (tiling.rows + tiling.outputs) * kBoxRowBytes + squares_bytes;
  arguments.stage_bytes = RoundUp(BoxesOfStage(tiling.outputs) * box_bytes, kStageAlignment);
  arguments.stages =
      std::min((kSharedBytes - kBarrierBytes - arguments.ResidualBytes()) / arguments.stage_bytes,
               kMaxStages);
  arguments.cluster_tiles_across =
      CeilDiv(product.out_columns.count, arguments.TileColumns() * tiling.cluster_outputs);
  return arguments;
}

cudaError_t MapSquares(Arguments& arguments) {
  const Product& product = arguments.product;
  const auto parts = CeilDiv<cuuint64_t>(product.in_columns.count, WideNorm::kPartColumns);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(kElementsPerFloat * product.in.count), parts};
  const cuuint64_t pitch = WideNorm::PitchFor(product.in.count) * sizeof(float);
  const cuuint32_t box[] = {
      static_cast<cuuint32_t>(kElementsPerFloat * arguments.tiling.rows),
      static_cast<cuuint32_t>(BoxesOfStage(arguments.tiling.outputs) * kBoxParts)};
  return MapTensor({.data = arguments.input_norm.squares,
                    .sizes = sizes,
                    .byte_strides = {&pitch, 1},
                    .box = box,
                    .swizzle = CU_TENSOR_MAP_SWIZZLE_NONE},
                   arguments.squares);
}

// In microseconds. The rates were fitted to a sweep of all tilings on an H100.
double PredictTime(const Arguments& arguments, const Gpu& gpu) {
  constexpr double kProductTime = 0.66 / (128 * 256);   // To multiply a box, per accumulator.
  constexpr double kArrivalTime = kBoxRowBytes / 78e3;  // To load a box's row into one SM.
  constexpr double kCacheTime = kBoxRowBytes / 11e6;    // To read it from the L2 cache.
  constexpr double kWriteTime = 2.2 / (128 * 256);      // To write the last tile, per accumulator.
  constexpr double kWeightCost = 2.5;  // Relative to inputs, which are in the cache already.
  const auto& [rows, outputs, cluster_rows, cluster_outputs] = arguments.tiling;
  const int cluster_tiles = arguments.cluster_tiles_down * arguments.cluster_tiles_across;
  const int waves = CeilDiv(cluster_tiles, gpu.multiprocessors / arguments.ClusterSize());
  const double block = std::max(rows * outputs * kProductTime, (rows + outputs) * kArrivalTime);
  const double cache =
      cluster_tiles * (rows * cluster_rows + kWeightCost * outputs * cluster_outputs) * kCacheTime;
  // A block with no rows still holds up its partner.
  const double idle =
      1.0 * arguments.cluster_tiles_down * cluster_rows / CeilDiv(arguments.product.in.count, rows);
  return CeilDiv(arguments.product.in_columns.count, kBoxColumns) * (waves * block + cache / 10) *
             idle +
         rows * outputs * kWriteTime;
}

}  // namespace
}  // namespace wide

std::vector<WideTiling> WideTilings(Epilogue epilogue) {
  std::vector<WideTiling> tilings;
  for (const int outputs : {256, 192, 128, 64, 32}) {
    if (epilogue == Epilogue::kGate && outputs / 2 % wide::kPieceColumns != 0) continue;
    for (const int rows : {2 * kWarpgroupRows, kWarpgroupRows}) {
      tilings.insert(tilings.end(),
                     {{rows, outputs, 1, 1}, {rows, outputs, 2, 1}, {rows, outputs, 1, 2}});
    }
  }
  return tilings;
}

WideTiling ChooseTiling(const Product& product, Epilogue epilogue, const Gpu& gpu) {
  return std::ranges::min(WideTilings(epilogue), {}, [&](const WideTiling& tiling) {
    return wide::PredictTime(wide::PlanArguments(product, {epilogue}, tiling), gpu);
  });
}

cudaError_t LaunchWideProduct(const Product& product, const WideFusion& fusion,
                              const WideTiling& tiling, const Gpu& gpu, Queue queue) {
  wide::Arguments arguments = wide::PlanArguments(product, fusion, tiling);
  const int inputs = product.in_columns.count;
  const int64_t element_bytes = SizeOf(product.in.dtype);
  cudaError_t error = MapMatrix({.data = product.weight,
                                 .rows = product.out_columns.count,
                                 .columns = inputs,
                                 .row_bytes = inputs * element_bytes,
                                 .box_rows = tiling.outputs / arguments.WeightCopies(),
                                 .promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B},
                                arguments.weight);
  if (error != cudaSuccess) return error;
  error = MapMatrix({.data = product.in.At(0, product.in_columns.first),
                     .rows = product.in.count,
                     .columns = inputs,
                     .row_bytes = product.in.stride * element_bytes,
                     .box_rows = tiling.rows / tiling.cluster_outputs},
                    arguments.in);
  if (error == cudaSuccess && arguments.HasInputNorm()) error = wide::MapSquares(arguments);
  if (error != cudaSuccess) return error;
  const int clusters = std::min(arguments.cluster_tiles_down * arguments.cluster_tiles_across,
                                gpu.multiprocessors / arguments.ClusterSize());
  return product.in.dtype == DType::kFp16 ? wide::Launch<DType::kFp16>(arguments, clusters, queue)
                                          : wide::Launch<DType::kBf16>(arguments, clusters, queue);
}

}  // namespace rondo::cuda
