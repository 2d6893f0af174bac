#include "kernels/cuda/experts/launch.h"

#include <algorithm>
#include <utility>

#include "kernels/cuda/experts/arguments.h"

namespace rondo::cuda {
namespace experts {
namespace {

int MostTiles(const Routing& routing, int rows, int tile_size) {
  const int choices = rows * routing.all_chosen();
  return std::min(choices, routing.all_experts() + choices / tile_size);
}

int RowBytes(const Rows& rows) { return static_cast<int>(rows.stride * SizeOf(rows.dtype)); }

int OutRowBytes(const PanelLayout& layout) {
  return RoundUp(layout.outputs, 2 * kBandPairs) * SizeOf(layout.dtype);
}

// Where the arrays of a batch lie in the workspace.
struct WorkspaceOffsets {
  WorkspaceOffsets(const ExpertsLayer& layer, int rows) {
    const int64_t positions = int64_t{rows} * layer.routing.all_chosen();
    const auto take = [&](int64_t bytes) { return std::exchange(end, RoundUp(end + bytes, 256)); };
    choices = take(positions * int64_t{sizeof(Choice)});
    experts = take(positions * int64_t{sizeof(int)});
    tokens = take(positions * int64_t{sizeof(int)});
    tiles = take(MostTiles(layer.routing, rows, kNarrowTile) * int64_t{sizeof(Tile)});
    hidden = take(positions * OutRowBytes(layer.up.layout));
    results = take(positions * OutRowBytes(layer.down.layout));
  }

  int64_t choices;
  int64_t experts;
  int64_t tokens;
  int64_t tiles;
  int64_t hidden;
  int64_t results;
  int64_t end = 0;
};

// `tokens` is the mean for an expert. Narrow tiles keep memory busy even if few experts are chosen,
// but an expert with several tiles dequantises its weights once for each.
int TileSize(int tokens, DType dtype, const Gpu& gpu) {
  if (gpu.compute_capability != 90 || dtype == DType::kFp32) return kPortableTile;
  return tokens <= kNarrowTile * 3 / 4 ? kNarrowTile : kWideTile;
}

// Tiles run in the order of their experts. With as many choices as experts, about two in three
// experts are chosen. Wide tiles are bound by arithmetic, and would gain nothing.
std::span<const std::byte> LikelyWeights(const ExpertsLayer& layer, int rows, int tile_size) {
  constexpr int64_t kMostBytes = 24 << 20;  // Half of an H100's L2 cache.
  if (tile_size != kNarrowTile || rows * layer.routing.chosen < layer.routing.experts) return {};
  const int64_t bytes = layer.routing.experts * layer.up.layout.expert_bytes();
  return {layer.up.data, static_cast<size_t>(std::min(bytes, kMostBytes))};
}

cudaError_t LaunchProduct(const ProductArguments& arguments, const Gpu& gpu, Queue queue) {
  if (arguments.tile_size == kPortableTile) return LaunchPortableProduct(arguments, queue);
  return arguments.weights.layout.dtype == DType::kBf16
             ? LaunchHopperProduct<DType::kBf16>(arguments, gpu, queue)
             : LaunchHopperProduct<DType::kFp16>(arguments, gpu, queue);
}

cudaError_t RouteAndMultiply(const RouteArguments& route, const ProductArguments& up,
                             const ProductArguments& down, const Gpu& gpu, Queue queue) {
  if (SuitsLoneToken(route, up, down)) return LaunchLoneToken(route, up, down, gpu, queue);
  cudaError_t error = LaunchRouteAndSort(route, queue);
  if (error == cudaSuccess) error = LaunchProduct(up, gpu, queue);
  return error == cudaSuccess ? LaunchProduct(down, gpu, queue) : error;
}

}  // namespace
}  // namespace experts

int64_t ExpertsWorkspaceBytes(const ExpertsLayer& layer, int rows) {
  return experts::WorkspaceOffsets(layer, rows).end;
}

cudaError_t LaunchExperts(const ExpertsLayer& layer, const ExpertsBatch& batch, Queue queue) {
  using enum experts::Epilogue;
  const Rows& rows = batch.rows;
  const experts::WorkspaceOffsets at(layer, rows.count);
  const int tile_size = experts::TileSize(rows.count * layer.routing.chosen / layer.routing.experts,
                                          rows.dtype, batch.gpu);
  const experts::RouteArguments route = {
      .routing = layer.routing,
      .bias = layer.bias,
      .logits = batch.logits,
      .places = batch.places,
      .choices = reinterpret_cast<experts::Choice*>(batch.workspace + at.choices),
      .experts = reinterpret_cast<int*>(batch.workspace + at.experts),
      .tokens = reinterpret_cast<int*>(batch.workspace + at.tokens),
      .tiles = reinterpret_cast<experts::Tile*>(batch.workspace + at.tiles),
      .most_tiles = experts::MostTiles(layer.routing, rows.count, tile_size),
      .tile_size = tile_size,
      .input_norm = batch.input_norm,
      .in = {rows.dtype, rows.At(0, layer.in), rows.stride, rows.count},
      .likely_weights = experts::LikelyWeights(layer, rows.count, tile_size)};
  const experts::ProductArguments up = {.weights = layer.up,
                                        .epilogue = layer.up.layout.gated ? kSwiGlu : kReluSquared,
                                        .tiles = route.tiles,
                                        .most_tiles = route.most_tiles,
                                        .tile_size = tile_size,
                                        .tokens = route.tokens,
                                        .in = rows.At(0, layer.in),
                                        .in_row_bytes = experts::RowBytes(rows),
                                        .out = batch.workspace + at.hidden,
                                        .out_row_bytes = experts::OutRowBytes(layer.up.layout)};
  const experts::ProductArguments down = {.weights = layer.down,
                                          .epilogue = kNone,
                                          .tiles = route.tiles,
                                          .most_tiles = route.most_tiles,
                                          .tile_size = tile_size,
                                          .tokens = nullptr,
                                          .in = up.out,
                                          .in_row_bytes = up.out_row_bytes,
                                          .out = batch.workspace + at.results,
                                          .out_row_bytes = experts::OutRowBytes(layer.down.layout)};

  const cudaError_t error = experts::RouteAndMultiply(route, up, down, batch.gpu, queue);
  if (error != cudaSuccess) return error;
  return experts::LaunchCombine({.choices = route.choices,
                                 .chosen = layer.routing.all_chosen(),
                                 .results = down.out,
                                 .result_row_bytes = down.out_row_bytes,
                                 .rows = rows,
                                 .out = {layer.out, layer.down.layout.outputs},
                                 .normalize = batch.normalize},
                                queue);
}

cudaError_t LaunchProjectHeads(const HeadsLayer& layer, const Rows& rows, const Gpu& gpu,
                               Queue queue) {
  // The heads are few, so wide tiles need more rows to fill the GPU than the experts' do.
  const int tile_size = experts::TileSize(rows.count / 4, rows.dtype, gpu);
  const auto size = static_cast<int>(SizeOf(rows.dtype));
  return experts::LaunchProduct({.weights = layer.weights,
                                 .epilogue = experts::Epilogue::kNone,
                                 .most_tiles = layer.heads * CeilDiv(rows.count, tile_size),
                                 .tile_size = tile_size,
                                 .rows = rows.count,
                                 .in = rows.At(0, layer.in),
                                 .in_row_bytes = experts::RowBytes(rows),
                                 .out = rows.At(0, layer.out),
                                 .out_row_bytes = experts::RowBytes(rows),
                                 .in_head_bytes = layer.weights.layout.inputs * size,
                                 .out_head_bytes = layer.weights.layout.outputs * size},
                                gpu, queue);
}

}  // namespace rondo::cuda
