#include "kernels/cuda/attention/launch.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <vector>

#include "kernels/cuda/attention/arguments.h"
#include "kernels/cuda/tensor_map.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace attention {
namespace {

constexpr int64_t kMaxWorkspaceBytes = 256 << 20;

int64_t WorkspaceBytesPerRow(const AttentionSpec& spec, const SplitRule& rule) {
  return SizeOf(DType::kFp32) * PartFloats(spec.head_dim) * spec.query_heads * rule.max_splits;
}

// Takes as many rows at a time as the workspace has room for.
cudaError_t Decode(const Arguments& all, const AttentionBatch& batch, Queue queue) {
  const AttentionSpec& spec = all.layer.spec;
  const SplitRule rule = batch.forced_splits == 0
                             ? SplitRule::For(spec, batch.gpu)
                             : SplitRule{batch.forced_splits, batch.forced_splits};
  const int room = std::min<int64_t>(std::ssize(batch.workspace) / WorkspaceBytesPerRow(spec, rule),
                                     DecodeArguments::kMaxRows);
  if (room == 0) return cudaErrorInvalidValue;

  DecodeArguments arguments = {all, rule, reinterpret_cast<float*>(batch.workspace.data())};
  cudaError_t error = cudaSuccess;
  for (int row = 0; error == cudaSuccess && row < batch.decode_rows; row += room) {
    arguments.rows.data = all.rows.At(row, 0);
    arguments.rows.count = std::min(room, batch.decode_rows - row);
    arguments.places = all.places + row;
    // With fewer tiles, bundles would be too few to keep the memory busy.
    const int tiles =
        HeadTiles(spec) * std::max(arguments.rows.count / TileTokens(spec),
                                   std::min(arguments.rows.count, batch.decode_sessions));
    arguments.may_bundle = CanBundle(batch.gpu) && 4 * tiles > 3 * batch.gpu.multiprocessors;
    error = LaunchDecode(arguments, batch.gpu, queue);
    if (error == cudaSuccess) error = LaunchMerge(arguments, batch.gpu, queue);
  }
  return error;
}

void CutIntoTiles(std::span<const PrefillRun> runs, int tile_rows, PrefillArguments& arguments) {
  arguments.tile_rows = tile_rows;
  arguments.tiles = 0;
  for (size_t i = 0; i < runs.size(); ++i) {
    arguments.tiles += CeilDiv(runs[i].num_tokens * GroupSize(arguments.layer.spec), tile_rows);
    arguments.tile_ends[i] = arguments.tiles;
    arguments.runs[i] = runs[i];
  }
}

// Tall tiles use a multiprocessor best, but may leave many of them idle in the last wave. A tile's
// height changes no bit.
cudaError_t PrefillOnHopper(std::span<const PrefillRun> runs, const Gpu& gpu,
                            PrefillArguments& arguments, Queue queue) {
  const AttentionSpec& spec = arguments.layer.spec;
  const auto time = [&](int warpgroups) {
    CutIntoTiles(runs, warpgroups * kWarpgroupRows, arguments);
    // Measured: a block's first warpgroup takes twice the time that each further one adds.
    return CeilDiv(arguments.tiles * spec.key_heads, gpu.multiprocessors) * (1 + warpgroups);
  };
  const auto choices =
      std::views::iota(1, HopperWarpgroups(spec.head_dim) + 1) | std::views::reverse;
  CutIntoTiles(runs, std::ranges::min(choices, {}, time) * kWarpgroupRows, arguments);
  return arguments.rows.dtype == DType::kBf16 ? LaunchHopperPrefill<DType::kBf16>(arguments, queue)
                                              : LaunchHopperPrefill<DType::kFp16>(arguments, queue);
}

cudaError_t Prefill(const Arguments& all, const AttentionBatch& batch, Queue queue) {
  const int dim = all.layer.spec.head_dim;
  const bool hopper = batch.gpu.compute_capability == 90 && dim == PaddedDim(dim);

  // Blocks start in order, so those with the most keys come first.
  std::vector<PrefillRun> sorted(batch.prefills.begin(), batch.prefills.end());
  std::erase_if(sorted, [](const PrefillRun& run) { return run.num_tokens == 0; });
  std::ranges::sort(sorted, std::greater(),
                    [](const PrefillRun& run) { return run.first.position + run.num_tokens; });

  PrefillArguments arguments = {all, batch.lone_prefill_tokens};
  cudaError_t error = cudaSuccess;
  for (std::span rest(sorted); error == cudaSuccess && !rest.empty();) {
    const auto runs = rest.first(std::min<size_t>(rest.size(), PrefillArguments::kMaxRuns));
    rest = rest.subspan(runs.size());
    if (hopper) {
      error = PrefillOnHopper(runs, batch.gpu, arguments, queue);
    } else {
      CutIntoTiles(runs, kPortableTileRows, arguments);
      error = LaunchPortablePrefill(arguments, queue);
    }
  }
  return error;
}

}  // namespace

cudaError_t MapPool(const Arguments& arguments, CUtensorMap& map) {
  const cuuint64_t dim = arguments.layer.spec.head_dim;
  const cuuint64_t row_bytes = dim * SizeOf(arguments.rows.dtype);
  const cuuint64_t sizes[] = {dim, kPageTokens, cuuint64_t{1} << 31};
  const cuuint64_t strides[] = {row_bytes, kSwizzleBytes};
  const cuuint32_t box[] = {kBoxColumns, kPageTokens, 1};
  return MapTensor({arguments.pool, sizes, strides, box}, map);
}

}  // namespace attention

int64_t AttentionWorkspaceBytes(const AttentionSpec& spec, const Gpu& gpu, int decode_rows) {
  if (spec.query_heads == 0) return 0;
  const int64_t row_bytes =
      attention::WorkspaceBytesPerRow(spec, attention::SplitRule::For(spec, gpu));
  return std::min(row_bytes * std::min(decode_rows, attention::DecodeArguments::kMaxRows),
                  attention::kMaxWorkspaceBytes);
}

cudaError_t LaunchAttention(const AttentionLayer& layer, const AttentionBatch& batch, Queue queue) {
  const attention::Arguments arguments = {layer, batch.rows, batch.pool, batch.places};
  cudaError_t error = attention::LaunchAppend(arguments, batch.decode_rows, queue);
  if (error != cudaSuccess || layer.spec.query_heads == 0) return error;
  if (batch.rows.dtype == DType::kFp32) return attention::LaunchFp32(arguments, queue);
  if (batch.decode_rows > 0) error = attention::Decode(arguments, batch, queue);
  return error == cudaSuccess ? attention::Prefill(arguments, batch, queue) : error;
}

}  // namespace rondo::cuda
