#include "kernels/cuda/chunk/launch.h"

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/chunk/split.h"
#include "kernels/cuda/tensor_map.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

using chunk::kBandRows;
using chunk::Pass;

cudaError_t MapRecords(const Batch& batch, CUtensorMap& map) {
  static_assert(kBandRows == kBoxColumns);
  const int64_t record_bytes = batch.op.record.input_bytes;
  return MapMatrix({.data = batch.input,
                    .rows = std::max(batch.num_tokens, 1),
                    .columns = record_bytes / 2,
                    .row_bytes = record_bytes,
                    .box_rows = kChunkTokens},
                   map);
}

cudaError_t LaunchPass(const chunk::Arguments& arguments, Pass pass, cudaStream_t stream) {
  switch (arguments.batch.op.spec.family) {
    case Family::kKda:
      return chunk::LaunchFamily<true, true>(arguments, pass, stream);
    case Family::kGdn:
      return chunk::LaunchFamily<true, false>(arguments, pass, stream);
    case Family::kGla:
      return chunk::LaunchFamily<false, true>(arguments, pass, stream);
    case Family::kSimpleGla:
    case Family::kSsd:
      return chunk::LaunchFamily<false, false>(arguments, pass, stream);
    case Family::kDiagonal:
    case Family::kMamba1:
    case Family::kRwkv7:
    case Family::kMamba3:
      break;
  }
  return cudaErrorInvalidValue;
}

}  // namespace

bool HasChunkScan(const OperatorSpec& spec, const Gpu& gpu) {
  return gpu.compute_capability == 90 && IsLinearAttention(spec.family) &&
         !HasLowRankUpdate(spec.family) && spec.dtype != DType::kFp32 &&
         spec.key_dim == chunk::kKeyDim && spec.value_dim % kBandRows == 0;
}

cudaError_t LaunchChunkScan(const Batch& batch, cudaStream_t stream) {
  chunk::Arguments arguments = {.batch = batch};
  const cudaError_t error = MapRecords(batch, arguments.records);
  return error == cudaSuccess ? LaunchPass(arguments, Pass::kScan, stream) : error;
}

cudaError_t LaunchSplitChunkScan(const Batch& batch, int spans, cudaStream_t stream) {
  // Rounding spans up to whole chunks can leave fewer of them.
  const int span_tokens = RoundUp(CeilDiv(batch.longest_segment, spans), kChunkTokens);
  chunk::Arguments arguments = {
      .batch = batch,
      .split = {.spans = CeilDiv(batch.longest_segment, span_tokens), .span_tokens = span_tokens}};
  cudaError_t error = MapRecords(batch, arguments.records);
  if (error == cudaSuccess) error = LaunchPass(arguments, Pass::kSummary, stream);
  if (error == cudaSuccess) error = chunk::LaunchChain(batch, arguments.split, stream);
  return error == cudaSuccess ? LaunchPass(arguments, Pass::kScan, stream) : error;
}

}  // namespace rondo::cuda
