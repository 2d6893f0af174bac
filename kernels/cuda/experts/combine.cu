// out[token] = the sum of weight * result over the token's choices, in fp32 and in their order.
#include "kernels/cuda/experts/arguments.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda::experts {
namespace {

constexpr int kCombineThreads = 128;
constexpr int kResultsInFlight = 9;

template <typename F>
__global__ void __launch_bounds__(kCombineThreads) Combine(const CombineArguments arguments) {
  AdmitSuccessor();
  // The second product has started, so the first has seen the end of Sort.
  const int token = blockIdx.x;
  const int lane = threadIdx.x % 32;
  int2 mine = {Choice::kNone, 0};
  if (lane < arguments.chosen) {
    mine =
        __ldcg(reinterpret_cast<const int2*>(arguments.choices) + token * arguments.chosen + lane);
  }
  AwaitPredecessor();

  const int column = (blockIdx.y * kCombineThreads + threadIdx.x) * F::kWidth;
  const bool inside = column < arguments.out.count;
  const std::byte* results = arguments.results + column * sizeof(typename F::Element);
  typename F::Values sum = {};
  for (int first = 0; first < arguments.chosen; first += kResultsInFlight) {
    typename F::Bits bits[kResultsInFlight] = {};
#pragma unroll
    for (int j = 0; j < kResultsInFlight; ++j) {
      const int position = __shfl_sync(~0U, mine.x, first + j);
      if (inside && first + j < arguments.chosen && position != Choice::kNone) {
        bits[j] = F::Fetch(results + position * arguments.result_row_bytes);
      }
    }
#pragma unroll
    for (int j = 0; j < kResultsInFlight; ++j) {
      const float weight = __int_as_float(__shfl_sync(~0U, mine.y, first + j));
      const typename F::Values values = F::Widen(bits[j]);
#pragma unroll
      for (int i = 0; i < F::kWidth; ++i) sum[i] = fmaf(weight, values[i], sum[i]);
    }
  }
  if (inside) F::Store(sum, arguments.rows.At(token, arguments.out.first + column));
}

}  // namespace

cudaError_t LaunchCombine(const CombineArguments& arguments, Queue queue) {
  return WithFormat(arguments.rows.dtype, arguments.out.count, [&]<typename F>(F /*format*/) {
    const int blocks = CeilDiv(arguments.out.count, kCombineThreads * F::kWidth);
    return LaunchKernel(Combine<F>,
                        {.grid = dim3(arguments.rows.count, blocks),
                         .block = kCombineThreads,
                         .stream = queue.stream,
                         .overlaps = queue.overlaps},
                        arguments);
  });
}

}  // namespace rondo::cuda::experts
