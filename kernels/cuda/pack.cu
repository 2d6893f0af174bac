// Moves dense tensors into input records, and checks and digests their values on the way. A block
// takes one token of one tensor.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 256;

// A row's digest is the sum of these, so it does not depend on which thread takes which value.
__device__ uint32_t MixValue(float value, int index) {
  uint32_t bits = __float_as_uint(value) + index * 0x9e3779b9U;
  bits = (bits ^ bits >> 16) * 0x85ebca6bU;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
  return bits ^ bits >> 16;
}

__device__ bool AreAligned(const std::byte* from, const std::byte* to) {
  return (reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to)) % sizeof(uint4) == 0;
}

// Copies the thread's share of the block's row, and returns what it found in those values.
template <typename F>
__device__ PackArguments::Finding MoveRow(const PackArguments::Tensor& tensor, std::byte* record) {
  using Element = F::Element;
  const auto* from =
      reinterpret_cast<const Element*>(tensor.data) + int64_t{blockIdx.x} * tensor.elements;
  auto* to = reinterpret_cast<Element*>(record + tensor.offset);
  PackArguments::Finding found = {};
#pragma unroll 2
  for (int i = threadIdx.x * F::kWidth; i < tensor.elements; i += kThreads * F::kWidth) {
    const auto bits = F::Fetch(from + i);
    *reinterpret_cast<F::Bits*>(to + i) = bits;
    int index = i;
    for (const float x : F::Widen(bits).values) {
      found.out_of_range |= !(x >= tensor.min && x <= tensor.max);
      found.outsized |= x < tensor.ordinary_min || x > tensor.ordinary_max;
      found.digest += MixValue(x, index++);
    }
  }
  return found;
}

template <typename F>
__global__ void __launch_bounds__(kThreads) Pack(const __grid_constant__ PackArguments arguments) {
  const PackArguments::Tensor& tensor = arguments.tensors[blockIdx.y];
  std::byte* record = arguments.records + blockIdx.x * arguments.record_bytes;
  const bool wide = tensor.elements % F::kWidth == 0 && AreAligned(tensor.data, record);
  __shared__ uint32_t digest;
  if (threadIdx.x == 0) digest = 0;
  const PackArguments::Finding own =
      wide ? MoveRow<F>(tensor, record) : MoveRow<Format<typename F::Element, 1>>(tensor, record);
  const bool out_of_range = __syncthreads_or(own.out_of_range);
  const uint32_t of_warp = __reduce_add_sync(~0U, own.digest);
  if (threadIdx.x % 32 == 0) atomicAdd(&digest, of_warp);
  const bool outsized = __syncthreads_or(own.outsized);
  if (threadIdx.x > 0) return;
  arguments.findings[blockIdx.x * gridDim.y + blockIdx.y] = {digest, out_of_range, outsized};
}

}  // namespace

cudaError_t LaunchPack(const PackArguments& arguments, cudaStream_t stream) {
  return WithFormat(arguments.dtype, kColumnAlignment, [&]<typename F>(F /*format*/) {
    Pack<F><<<dim3(arguments.tokens, arguments.num_tensors), kThreads, 0, stream>>>(arguments);
    return cudaGetLastError();
  });
}

}  // namespace rondo::cuda
