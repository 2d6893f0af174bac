#include "kernels/cuda/chunk/launch.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/chunk/split.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

using chunk::kBandRows;
using chunk::Pass;

// Through the runtime, so that the program loads without a driver.
PFN_cuTensorMapEncodeTiled_v12000 FindMapEncoder() {
  void* function = nullptr;
  const cudaError_t error = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                                             12000, cudaEnableDefault);
  return error == cudaSuccess ? reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function)
                              : nullptr;
}

cudaError_t MapRecords(const Batch& batch, CUtensorMap& map) {
  static const auto encode = FindMapEncoder();
  if (encode == nullptr) return cudaErrorSymbolNotFound;
  const auto record_bytes = static_cast<cuuint64_t>(batch.op.record.input_bytes);
  const cuuint64_t sizes[] = {record_bytes / 2,
                              static_cast<cuuint64_t>(std::max(batch.num_tokens, 1))};
  const cuuint32_t box[] = {kBandRows, kChunkTokens};
  const cuuint32_t steps[] = {1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<std::byte*>(batch.input), sizes,
             &record_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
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
      break;
  }
  return cudaErrorInvalidValue;
}

}  // namespace

bool HasChunkScan(const OperatorSpec& spec, const Gpu& gpu) {
  return gpu.compute_capability == 90 && spec.family != Family::kDiagonal &&
         spec.dtype != DType::kFp32 && spec.key_dim == chunk::kKeyDim &&
         spec.value_dim % kBandRows == 0;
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
