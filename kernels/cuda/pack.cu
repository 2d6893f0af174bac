// Moves dense tensors into input records, and checks their values on the way. A block takes one
// token of one tensor.
#include "kernels/cuda/launch.h"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 256;

template <typename F>
__device__ bool MoveRow(const PackArguments::Tensor& tensor, std::byte* record) {
  using Element = F::Element;
  const auto* from =
      reinterpret_cast<const Element*>(tensor.data) + int64_t{blockIdx.x} * tensor.elements;
  auto* to = reinterpret_cast<Element*>(record + tensor.offset);
  bool within = true;
#pragma unroll 2
  for (int i = threadIdx.x * F::kWidth; i < tensor.elements; i += kThreads * F::kWidth) {
    const auto bits = F::Fetch(from + i);
    *reinterpret_cast<F::Bits*>(to + i) = bits;
    for (const float x : F::Widen(bits).values) within &= x >= tensor.min && x <= tensor.max;
  }
  return within;
}

template <typename F>
__global__ void __launch_bounds__(kThreads) Pack(const __grid_constant__ PackArguments arguments) {
  const PackArguments::Tensor& tensor = arguments.tensors[blockIdx.y];
  std::byte* record = arguments.records + blockIdx.x * arguments.record_bytes;
  const bool wide = tensor.elements % F::kWidth == 0 && (reinterpret_cast<uintptr_t>(tensor.data) |
                                                         reinterpret_cast<uintptr_t>(record)) %
                                                                sizeof(uint4) ==
                                                            0;
  const bool within =
      wide ? MoveRow<F>(tensor, record) : MoveRow<Format<typename F::Element, 1>>(tensor, record);
  if (__syncthreads_or(!within) && threadIdx.x == 0) arguments.faults[blockIdx.x] = blockIdx.y + 1;
}

}  // namespace

cudaError_t LaunchPack(const PackArguments& arguments, cudaStream_t stream) {
  return WithFormat(arguments.dtype, kColumnAlignment, [&]<typename F>(F /*format*/) {
    Pack<F><<<dim3(arguments.tokens, arguments.num_tensors), kThreads, 0, stream>>>(arguments);
    return cudaGetLastError();
  });
}

}  // namespace rondo::cuda
