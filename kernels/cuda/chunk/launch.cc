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

// TMA's strides are multiples of 16 bytes.
constexpr int kKeyDimStep = 8;

cudaError_t MapTensors(const Batch& batch, chunk::Maps& maps) {
  static_assert(kBandRows == kBoxColumns);
  const OperatorSpec& spec = batch.op.spec;
  const RecordLayout& record = batch.op.record;
  const int tokens = std::max(batch.num_tokens, 1);
  const int rank = spec.mimo_rank > 0 ? kMaxMimoRank : 1;
  cudaError_t error = MapMatrix({.data = batch.input,
                                 .rows = tokens,
                                 .columns = record.input_bytes / 2,
                                 .row_bytes = record.input_bytes,
                                 .box_rows = kChunkTokens / rank},
                                maps.records);
  if (error == cudaSuccess && !record.fp32_output) {
    error = MapMatrix({.data = batch.output,
                       .rows = tokens,
                       .columns = batch.op.slot.rows,
                       .row_bytes = record.output_bytes,
                       .box_rows = kChunkTokens},
                      maps.outputs);
  }
  if (!chunk::PadsKeys(spec)) return error;

  const auto map_heads = [&](int64_t offset, cuuint64_t heads, CUtensorMap& map) {
    const auto channels = static_cast<cuuint64_t>(spec.key_dim);
    const cuuint64_t sizes[] = {channels, heads, static_cast<cuuint64_t>(spec.readouts()),
                                static_cast<cuuint64_t>(tokens)};
    const cuuint64_t strides[] = {2 * channels, 2 * channels * heads,
                                  static_cast<cuuint64_t>(record.input_bytes)};
    const cuuint32_t box[] = {kBoxColumns, 1, static_cast<cuuint32_t>(rank),
                              static_cast<cuuint32_t>(kChunkTokens / rank)};
    if (error == cudaSuccess) error = MapTensor({batch.input + offset, sizes, strides, box}, map);
  };
  map_heads(record.query, spec.key_heads, maps.queries);
  map_heads(record.key, spec.key_heads, maps.keys);
  if (HasChannelDecay(spec.family)) map_heads(record.gate, spec.value_heads, maps.gates);
  if (ErasesAndAdds(spec.family)) map_heads(record.beta, spec.value_heads, maps.rates);
  return error;
}

cudaError_t LaunchPass(const chunk::Arguments& arguments, Pass pass, cudaStream_t stream) {
  using enum Family;
  switch (arguments.batch.op.spec.family) {
    case kKda:
      return chunk::LaunchFamily<kKda>(arguments, pass, stream);
    case kGdn:
      return chunk::LaunchFamily<kGdn>(arguments, pass, stream);
    case kGla:
      return chunk::LaunchFamily<kGla>(arguments, pass, stream);
    case kSimpleGla:
    case kSsd:
      return chunk::LaunchFamily<kSsd>(arguments, pass, stream);
    case kRwkv7:
      return chunk::LaunchFamily<kRwkv7>(arguments, pass, stream);
    case kMamba3:
      return chunk::LaunchFamily<kMamba3>(arguments, pass, stream);
    case kDiagonal:
    case kMamba1:
      break;
  }
  return cudaErrorInvalidValue;
}

}  // namespace

bool HasChunkScan(const OperatorSpec& spec, const Gpu& gpu) {
  // A head's carry (trapezoid.cuh) may be rewritten in place, so one block must take the whole
  // head.
  if (IsTrapezoidal(spec.family) && spec.value_dim != kBandRows) return false;
  return gpu.compute_capability == 90 && IsLinearAttention(spec.family) &&
         spec.dtype != DType::kFp32 && spec.key_dim <= chunk::MaxKeyDimOf(spec.family) &&
         spec.key_dim % kKeyDimStep == 0 && spec.value_dim % kBandRows == 0;
}

bool HasScanNorm(const OperatorSpec& spec, const Gpu& gpu) {
  return HasChunkScan(spec, gpu) &&
         (spec.family == Family::kSsd || spec.family == Family::kSimpleGla) &&
         spec.dtype == DType::kBf16 && !chunk::PadsKeys(spec);
}

cudaError_t LaunchChunkScan(const Batch& batch, const ScanNorm& norm, cudaStream_t stream) {
  chunk::Arguments arguments = {.batch = batch, .norm = norm};
  const cudaError_t error = MapTensors(batch, arguments.maps);
  return error == cudaSuccess ? LaunchPass(arguments, Pass::kScan, stream) : error;
}

cudaError_t LaunchSplitChunkScan(const Batch& batch, const ScanNorm& norm, int spans,
                                 cudaStream_t stream) {
  // Rounding spans up to whole chunks can leave fewer of them.
  const int span_tokens = RoundUp(CeilDiv(batch.longest_segment, spans), kChunkTokens);
  chunk::Arguments arguments = {
      .batch = batch,
      .split = {.spans = CeilDiv(batch.longest_segment, span_tokens), .span_tokens = span_tokens},
      .norm = norm};
  cudaError_t error = MapTensors(batch, arguments.maps);
  if (error == cudaSuccess) error = LaunchPass(arguments, Pass::kSummary, stream);
  if (error == cudaSuccess) error = chunk::LaunchChain(batch, arguments.split, stream);
  return error == cudaSuccess ? LaunchPass(arguments, Pass::kScan, stream) : error;
}

}  // namespace rondo::cuda
