#include "kernels/cuda/chunk/launch.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <cstdint>

namespace rondo::cuda {
namespace {

using chunk::kBandRows;
using chunk::Traits;

// Through the runtime, so that the program loads without a driver.
PFN_cuTensorMapEncodeTiled_v12000 FindMapEncoder() {
  void* function = nullptr;
  const cudaError_t error =
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return error == cudaSuccess ? reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function) : nullptr;
}

cudaError_t MapRecords(const Batch& batch, CUtensorMap& map) {
  static const auto encode = FindMapEncoder();
  if (encode == nullptr) return cudaErrorSymbolNotFound;
  const auto record_bytes = static_cast<cuuint64_t>(batch.op.record.input_bytes);
  const cuuint64_t sizes[] = {record_bytes / 2, static_cast<cuuint64_t>(std::max(batch.num_tokens, 1))};
  const cuuint32_t box[] = {kBandRows, kChunkTokens};
  const cuuint32_t steps[] = {1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<std::byte*>(batch.input), sizes,
             &record_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

template <bool Delta, bool ChannelDecay>
cudaError_t LaunchFamily(const chunk::Arguments& arguments, const Gpu& gpu, cudaStream_t stream) {
  const Batch& batch = arguments.batch;
  const OperatorSpec& spec = batch.op.spec;
  // Two bands in a block share its preparation, but alone a band is quicker.
  const bool crowded = batch.num_segments * batch.op.slot.rows / kBandRows > gpu.multiprocessors;
  if (crowded && spec.value_dim % (2 * kBandRows) == 0) {
    return chunk::Launch<Traits<Delta, ChannelDecay, 2>>(arguments, stream);
  }
  if constexpr (!Delta && !ChannelDecay) {
    if (crowded && spec.value_dim == kBandRows && spec.value_heads / spec.key_heads % 2 == 0) {
      return chunk::Launch<Traits<Delta, ChannelDecay, 2, 2>>(arguments, stream);
    }
  }
  return chunk::Launch<Traits<Delta, ChannelDecay, 1>>(arguments, stream);
}

}  // namespace

bool HasChunkScan(const OperatorSpec& spec, const Gpu& gpu) {
  return gpu.compute_capability == 90 && spec.family != Family::kDiagonal &&
         spec.dtype != DType::kFp32 && spec.key_dim == chunk::kKeyDim &&
         spec.value_dim % kBandRows == 0;
}

cudaError_t LaunchChunkScan(const Batch& batch, const Gpu& gpu, cudaStream_t stream) {
  chunk::Arguments arguments = {.batch = batch};
  const cudaError_t error = MapRecords(batch, arguments.records);
  if (error != cudaSuccess) return error;
  switch (batch.op.spec.family) {
    case Family::kKda:
      return LaunchFamily<true, true>(arguments, gpu, stream);
    case Family::kGdn:
      return LaunchFamily<true, false>(arguments, gpu, stream);
    case Family::kGla:
      return LaunchFamily<false, true>(arguments, gpu, stream);
    case Family::kSimpleGla:
    case Family::kSsd:
      return LaunchFamily<false, false>(arguments, gpu, stream);
    case Family::kDiagonal:
      break;
  }
  return cudaErrorInvalidValue;
}

}  // namespace rondo::cuda
