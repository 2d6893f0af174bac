// out[token] = the sum of weight * result over the token's choices, in fp32 and in their order.
// CombineAndNormalize adds that to the residual instead, and writes the residual's RMS norm.
//
// Work. A thread takes a strip of one token's columns. To normalise, one block takes all of them.
#include "kernels/cuda/experts/arguments.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/cuda/team.cuh"

namespace rondo::cuda::experts {
namespace {

constexpr int kCombineThreads = 128;
constexpr int kMaxNormalizingThreads = kMaxNormalizedColumns / kColumnAlignment;
constexpr int kResultsInFlight = 9;

// Lane j returns choice j of the block's token. This may come before the PDL wait: the down GEMM
// lets this kernel start only after the kernel that wrote the choices has ended.
__device__ __forceinline__ Choice LoadChoice(const CombineArguments& arguments) {
  const int lane = threadIdx.x % 32;
  if (lane >= arguments.chosen) return {Choice::kNone, 0};
  const int2 words = __ldcg(reinterpret_cast<const int2*>(arguments.choices) +
                            blockIdx.x * arguments.chosen + lane);
  return {words.x, __int_as_float(words.y)};
}

// Every lane of a warp must call it. Past the last column it returns zeros.
template <typename F>
__device__ __forceinline__ F::Values SumResults(const CombineArguments& arguments, Choice mine,
                                                int column) {
  const bool inside = column < arguments.out.count;
  const std::byte* results = arguments.results + column * sizeof(typename F::Element);
  typename F::Values sum = {};
  for (int first = 0; first < arguments.chosen; first += kResultsInFlight) {
    typename F::Bits bits[kResultsInFlight] = {};
#pragma unroll
    for (int j = 0; j < kResultsInFlight; ++j) {
      const int position = __shfl_sync(~0U, mine.position, first + j);
      if (inside && first + j < arguments.chosen && position != Choice::kNone) {
        bits[j] = F::Fetch(results + position * arguments.result_row_bytes);
      }
    }
#pragma unroll
    for (int j = 0; j < kResultsInFlight; ++j) {
      const float weight = __shfl_sync(~0U, mine.weight, first + j);
      const typename F::Values values = F::Widen(bits[j]);
#pragma unroll
      for (int i = 0; i < F::kWidth; ++i) sum[i] = fmaf(weight, values[i], sum[i]);
    }
  }
  return sum;
}

template <typename F>
__global__ void __launch_bounds__(kCombineThreads) Combine(const CombineArguments arguments) {
  AdmitSuccessor();
  const Choice mine = LoadChoice(arguments);
  AwaitResults();
  const int column = (blockIdx.y * kCombineThreads + threadIdx.x) * F::kWidth;
  const typename F::Values sum = SumResults<F>(arguments, mine, column);
  if (column < arguments.out.count)
    F::Store(sum, arguments.rows.At(blockIdx.x, arguments.out.first + column));
}

// The sum is rounded before it joins the residual, as if it had been stored.
template <typename F>
__global__ void __maxnreg__(64) CombineAndNormalize(const CombineArguments arguments) {
  __shared__ float warp_squares[kMaxNormalizingThreads / 32];
  const NormalizeArguments& norm = arguments.normalize;
  const int column = threadIdx.x * F::kWidth;
  const int lane = threadIdx.x % 32;
  const bool inside = column < norm.out.count;
  float* const residual = norm.residual + int64_t{blockIdx.x} * norm.out.count + column;
  AdmitSuccessor();
  if (inside) PrefetchToL1(norm.weight + column);
  const Choice mine = LoadChoice(arguments);
  AwaitResults();

  if (inside) PrefetchToL1(residual);
  const typename F::Values sum = SumResults<F>(arguments, mine, column);
  typename F::Values x = {};
  if (inside) x = F::Fp32::Load(residual);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < F::kWidth && inside; ++i) {
    x[i] = __fmaf_rn(norm.addend_scale, static_cast<float>(typename F::Element(sum[i])), x[i]);
    squares = __fmaf_rn(x[i], x[i], squares);
  }
  if (inside) F::Fp32::Store(x, residual);
  warp_squares[threadIdx.x / 32] = WarpTeam::Sum(squares);
  __syncthreads();
  squares = WarpTeam::Sum(lane < blockDim.x / 32 ? warp_squares[lane] : 0);
  if (!inside) return;
  const float scale = rsqrtf(squares / static_cast<float>(norm.out.count) + norm.epsilon);
  const typename F::Values weights = F::Fp32::Load(norm.weight + column);
  F::Store(MakeStrip<F::kWidth>([&](int i) { return x[i] * scale * weights[i]; }),
           arguments.rows.At(blockIdx.x, norm.out.first + column));
}

}  // namespace

cudaError_t LaunchCombine(const CombineArguments& arguments, Queue queue) {
  const auto launch = [&](void (*kernel)(CombineArguments), int blocks, int threads) {
    return LaunchKernel(kernel,
                        {.grid = dim3(arguments.rows.count, blocks),
                         .block = dim3(threads),
                         .stream = queue.stream,
                         .overlaps = queue.overlaps},
                        arguments);
  };
  const int columns = arguments.out.count;
  if (arguments.normalize.residual != nullptr) {
    return launch(arguments.rows.dtype == DType::kBf16
                      ? CombineAndNormalize<Format<__nv_bfloat16, kColumnAlignment>>
                      : CombineAndNormalize<Format<__half, kColumnAlignment>>,
                  1, RoundUp(columns / kColumnAlignment, 32));
  }
  return WithFormat(arguments.rows.dtype, columns, [&]<typename F>(F /*format*/) {
    return launch(Combine<F>, CeilDiv(columns, kCombineThreads * F::kWidth), kCombineThreads);
  });
}

}  // namespace rondo::cuda::experts
